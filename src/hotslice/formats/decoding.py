"""Decoding a `PackedMatrix` to a torch tensor on any device.

numba and Triton are imported on first use, because a dense checkpoint needs neither.
"""

import warnings
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch

from hotslice.formats.definition import to_torch_tensor
from hotslice.formats.elements import ELEMENTS
from hotslice.formats.packed import PackedMatrix, RawTensor

# A row's statistics and scales take about as much memory as this many values.
_MIN_ROW_VALUE_COUNT = 16


def decode_to_tensor(
    matrix: PackedMatrix, dtype: torch.dtype, device: torch.device | str | int = "cpu"
) -> torch.Tensor:
    """Return the values of `matrix` as a contiguous [rows, columns] tensor.

    A dense matrix that needs no conversion is returned as a view of `matrix.codes`.
    """
    device = torch.device(device)
    if matrix.is_dense and isinstance(matrix.codes, np.ndarray):
        rows = matrix.rows
        shape = len(matrix.codes), matrix.columns
        stored = to_torch_tensor(RawTensor(matrix.element.name, shape, matrix.codes.ravel()))
        return stored[rows.start : rows.stop : rows.step].contiguous().to(device, dtype)
    decode = decode_with_triton if supports_triton(device) else _decode_with_numba
    return decode(matrix, dtype == torch.bfloat16, device).to(dtype)


def decode_with_triton(matrix: PackedMatrix, bfloat16: bool, device: torch.device) -> torch.Tensor:
    """Decode to float32 or BF16 on the current stream. Only the packed bytes are copied."""
    from hotslice.formats.cuda_transfer import CHUNK_VALUE_COUNT, upload_matrix
    from hotslice.formats.triton_kernel import launch_kernel

    values = torch.empty(
        matrix.shape, dtype=torch.int16 if bfloat16 else torch.float32, device=device
    )
    for rows in iter_row_chunks(matrix, CHUNK_VALUE_COUNT):
        chunk = matrix.slice_rows(rows)
        # Blocking, because a busy stream would otherwise hold a pinned copy of every matrix.
        uploaded = upload_matrix(chunk, device, non_blocking=False)
        launch_kernel(uploaded, chunk.shape, output=values[rows])
    return values.view(torch.bfloat16) if bfloat16 else values


@cache
def supports_triton(device: torch.device) -> bool:
    """Return whether the GPU kernel runs on `device` and decodes as the CPU kernel does."""
    if device.type != "cuda":
        return False
    matrix = build_probe_matrix()
    try:
        values = decode_with_triton(matrix, True, device)
        if torch.equal(values, _decode_with_numba(matrix, True, device)):
            return True
        cause = "it disagrees with the CPU kernel"
    except torch.OutOfMemoryError:
        raise  # This may be temporary, so it must not be cached.
    # Triton, its compilers and the driver share no exception type.
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
    warnings.warn(f"Decoding on the CPU; the GPU kernel fails on {device}: {cause}", stacklevel=2)
    return False


def iter_row_chunks(matrix: PackedMatrix, value_count: int) -> Iterator[slice]:
    """Yield slices of rows with at most `value_count` values, but at least one row."""
    height = max(value_count // max(matrix.columns, _MIN_ROW_VALUE_COUNT), 1)
    return (slice(start, start + height) for start in range(0, len(matrix.rows), height))


def build_probe_matrix() -> PackedMatrix:
    """Return a small random NVFP4 matrix, on which the two kernels are compared."""
    generator = np.random.default_rng(0)
    codes = generator.integers(256, size=(6, 1024), dtype=np.uint8)
    scales = generator.integers(40, 80, size=(6, 128), dtype=np.uint8)
    scale_table = ELEMENTS["F8_E4M3"].values * np.float32(0.01)
    return PackedMatrix(
        "nvfp4", ELEMENTS["E2M1"], codes, range(6), 2048, (1, 16), scales, scale_table
    )


def _decode_with_numba(matrix: PackedMatrix, bfloat16: bool, device: torch.device) -> torch.Tensor:
    from hotslice.formats.kernel import decode_matrix

    values = torch.from_numpy(decode_matrix(matrix, bfloat16=bfloat16))
    return (values.view(torch.bfloat16) if bfloat16 else values).to(device)
