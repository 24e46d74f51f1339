"""Copying rows of a `PackedMatrix` to a GPU, and results back, through pinned memory.

torch pools pinned buffers, and reuses one only after its copy has finished. With a CPU device,
which Triton's interpreter uses, the same code runs without pinning.
"""

from collections.abc import Mapping

import numpy as np
import torch
import triton.language as tl

from hotslice.formats.packed import PackedMatrix
from hotslice.formats.triton_kernel import DeviceMatrix

# The values that one launch handles. This bounds device and pinned memory.
CHUNK_VALUE_COUNT = 1 << 24
_ALIGNMENT = 256
_TORCH_DTYPES = {np.uint8: torch.uint8, np.int32: torch.int32, np.float32: torch.float32}

# An array, and the indices of the rows to upload; None for all.
_Selection = tuple[np.ndarray, np.ndarray | None]


class Download:
    """An asynchronous copy of a tensor to the host, on the current stream."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._event = torch.cuda.Event(blocking=True) if tensor.is_cuda else None
        if self._event:
            self._event.record(torch.cuda.current_stream(tensor.device))

    def wait_for_array(self) -> np.ndarray:
        if self._event:
            self._event.synchronize()
        return self._copy.numpy()


def upload_matrix(
    matrix: PackedMatrix,
    device: torch.device,
    row_mask: np.ndarray | None = None,
    *,
    non_blocking: bool = True,
) -> DeviceMatrix:
    """Start one copy of all rows of `matrix`, or of those in `row_mask`, on the current stream.

    Without `row_mask`, `matrix.codes` may be a uint8 tensor on `device`, which is used in place.
    """
    rows = np.arange(matrix.rows.start, matrix.rows.stop, matrix.rows.step)
    row_indices = None
    if row_mask is not None:
        rows = rows[row_mask]
        row_indices = np.where(row_mask, row_mask.cumsum() - 1, -1).astype(np.int32)
    is_resident = isinstance(matrix.codes, torch.Tensor)
    cell_rows = rows // matrix.block[0]
    selections = {
        "codes": (None if is_resident else matrix.codes, rows),
        "table": (matrix.element.values if len(matrix.element.values) else None, None),
        "scales": (matrix.scales, cell_rows),
        "scale_table": (matrix.scale_table, None),
        "zeros": (matrix.zeros, cell_rows),
        "column_groups": (matrix.column_groups, None),
        "column_scales": (matrix.column_scales, None),
        "row_indices": (row_indices, None),
    }
    present = {name: (a, indices) for name, (a, indices) in selections.items() if a is not None}
    tensors, row_stride = _upload_arrays(present, device, non_blocking), matrix.codes.shape[1]
    if isinstance(matrix.codes, torch.Tensor):
        tensors["codes"] = matrix.codes[matrix.rows.start : matrix.rows.stop : matrix.rows.step]
        row_stride = tensors["codes"].stride(0)
    cell_count = 0 if matrix.scales is None else matrix.scales.shape[1]
    bits = tl.constexpr(matrix.element.bits)
    return DeviceMatrix(bits, row_stride, cell_count, matrix.block[1], **tensors)


def _upload_arrays(
    selections: Mapping[str, _Selection], device: torch.device, non_blocking: bool
) -> dict[str, torch.Tensor]:
    """Gather the arrays in one pinned buffer, and return flat views of its copy on `device`."""
    sizes = [
        a.nbytes if rows is None else len(rows) * a[0].nbytes for a, rows in selections.values()
    ]
    padded_sizes = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    pinned = torch.empty(
        sum(padded_sizes), dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"
    )
    buffer, offset = pinned.numpy(), 0
    for (array, rows), size, padded_size in zip(
        selections.values(), sizes, padded_sizes, strict=True
    ):
        staged = buffer[offset : offset + size].view(array.dtype)
        if rows is None:
            staged[:] = array
        else:
            # In any other mode, `take` writes to a temporary first.
            array.take(rows, axis=0, out=staged.reshape(len(rows), -1), mode="clip")
        offset += padded_size
    views = pinned.to(device, non_blocking=non_blocking).split_with_sizes(padded_sizes)
    return {
        name: view.view(_TORCH_DTYPES[array.dtype.type])
        for (name, (array, _)), view in zip(selections.items(), views, strict=True)
    }
