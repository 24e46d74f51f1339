"""One verification job without its files: `python -m benchmarks.gpu_job DEVICE MATRICES THREADS`.

It measures INT4 matrices against 2% of a BF16 reference, and prints the device that it used.
`auto` would keep NVFP4 on the CPU.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from hotslice.formats.elements import ELEMENTS
from hotslice.formats.packed import PackedMatrix
from hotslice.verify.backends.cpu import Backend
from hotslice.verify.backends.selection import choose_backend

ROW_COUNT, COLUMN_COUNT = 2048, 6144
VALUE_COUNT = ROW_COUNT * COLUMN_COUNT
MatrixPair = tuple[PackedMatrix, PackedMatrix]


def make_matrix_pairs(count: int) -> list[MatrixPair]:
    """Return NVFP4 sources with BF16 references, each in its own pageable memory."""
    generator, rows = np.random.default_rng(0), range(ROW_COUNT)
    codes = generator.integers(256, size=(ROW_COUNT, COLUMN_COUNT // 2), dtype=np.uint8)
    scales = generator.integers(50, 70, size=(ROW_COUNT, COLUMN_COUNT // 16), dtype=np.uint8)
    table = ELEMENTS["F8_E4M3"].values * np.float32(0.01)
    source = PackedMatrix(
        "nvfp4", ELEMENTS["E2M1"], codes, rows, COLUMN_COUNT, (1, 16), scales, table
    )
    bits = generator.integers(0x3B00, 0x3D00, size=source.shape, dtype=np.uint16).view(np.uint8)
    return [
        (
            replace(source, codes=codes.copy(), scales=scales.copy()),
            PackedMatrix("bf16", ELEMENTS["BF16"], bits.copy(), rows, COLUMN_COUNT),
        )
        for _ in range(count)
    ]


def convert_to_int4(matrix: PackedMatrix) -> PackedMatrix:
    """The same codes, with a float scale for each group of 128."""
    scales = np.ascontiguousarray(matrix.scale_table[matrix.scales[:, ::8]])
    layout = {"element": ELEMENTS["INT4"], "block": (1, 128), "scale_table": None}
    return replace(matrix, format="int4", scales=scales, **layout)


def select_rows(coverage: float) -> np.ndarray:
    return np.arange(ROW_COUNT) < round(coverage * ROW_COUNT)


def measure_pairs(
    backend: Backend, pool: ThreadPoolExecutor, pairs: list[MatrixPair], count: int, coverage: float
) -> set[str | None]:
    """Measure `count` matrices, and return their distinct digests."""
    compared = select_rows(coverage)
    digests = pool.map(
        lambda pair: backend(*pair, compared, True).digest, islice(cycle(pairs), count)
    )
    return set(digests)


def run_job(device: str, matrix_count: int, thread_count: int) -> None:
    backend = choose_backend(
        device, value_count=matrix_count * VALUE_COUNT, thread_count=thread_count
    )
    pairs = [(convert_to_int4(source), reference) for source, reference in make_matrix_pairs(16)]
    with ThreadPoolExecutor(thread_count) as pool:
        measure_pairs(backend, pool, pairs, matrix_count, 0.02)
    print(backend.device_name)


if __name__ == "__main__":
    run_job(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
