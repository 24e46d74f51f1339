"""Measuring a matrix with the GPU kernel, one chunk of rows at a time.

Each thread has its own stream, and stages the next chunk while the GPU processes the previous one.
So copies overlap arithmetic and hashing, and a thread holds at most two chunks.
"""

import threading
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch

from hotslice.formats.cuda_transfer import CHUNK_VALUE_COUNT, Download, upload_matrix
from hotslice.formats.decoding import iter_row_chunks
from hotslice.formats.packed import PackedMatrix
from hotslice.formats.triton_digest import DeviceDigest
from hotslice.formats.triton_kernel import STATISTIC_COUNT, launch_kernel
from hotslice.verify.backends import cpu


class CudaBackend:
    """A `Backend`. With a CPU `device` it runs in Triton's interpreter."""

    def __init__(self, device: torch.device, chunk_value_count: int = CHUNK_VALUE_COUNT) -> None:
        self._device, self._chunk_value_count = device, chunk_value_count
        self._thread_state = threading.local()

    def __call__(
        self, source: PackedMatrix, reference: PackedMatrix, compared: np.ndarray, hashed: bool
    ) -> cpu.Measurement:
        row_count, column_count = source.shape
        if not row_count or not 0 < column_count <= self._chunk_value_count:
            return cpu.measure_matrix(source, reference, compared, hashed)
        row_size = source.codes.shape[1] if source.is_dense else 2 * column_count
        digest = DeviceDigest(row_count * row_size) if hashed else None
        sums = np.empty((row_count, STATISTIC_COUNT))
        pending: list[tuple[slice, Download]] = []
        with self._use_thread_stream():
            for rows in iter_row_chunks(source, self._chunk_value_count):
                chunk = source.slice_rows(rows), reference.slice_rows(rows), compared[rows]
                pending.append((rows, self._start_chunk(*chunk, digest)))
                if len(pending) == 2:
                    finished_rows, download = pending.pop(0)
                    sums[finished_rows] = download.wait_for_array()
            hexdigest = digest.hexdigest() if digest else None
            ((finished_rows, download),) = pending
            sums[finished_rows] = download.wait_for_array()
        return cpu.Measurement(sums, hexdigest)

    def _start_chunk(
        self,
        source: PackedMatrix,
        reference: PackedMatrix,
        compared: np.ndarray,
        digest: DeviceDigest | None,
    ) -> Download:
        device = self._device
        uploaded = upload_matrix(source, device)
        expected = upload_matrix(reference, device, compared) if compared.any() else None
        statistics = torch.empty(len(compared), STATISTIC_COUNT, dtype=torch.float32, device=device)
        rounded = None
        if digest and not source.is_dense:
            rounded = torch.empty(len(compared) * source.columns, dtype=torch.int16, device=device)
        launch_kernel(
            uploaded, source.shape, reference=expected, statistics=statistics, output=rounded
        )
        download = Download(statistics)
        if digest and rounded is not None:
            digest.update(rounded.view(torch.uint8))
        elif digest:
            digest.update(uploaded.codes[: len(compared) * uploaded.row_stride])
        return download

    def _use_thread_stream(self) -> AbstractContextManager:
        if self._device.type != "cuda":
            return nullcontext()
        if not hasattr(self._thread_state, "stream"):
            self._thread_state.stream = torch.cuda.Stream(self._device)
        return torch.cuda.stream(self._thread_state.stream)
