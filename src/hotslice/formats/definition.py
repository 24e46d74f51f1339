"""The definition of every format's values, in torch."""

import numpy as np
import torch

from hotslice.formats.dtypes import TORCH_NAMES
from hotslice.formats.packed import PackedMatrix, RawTensor

TORCH_DTYPES = {dtype: getattr(torch, name) for dtype, name in TORCH_NAMES.items()}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_STORED_DTYPES = DTYPE_NAMES | {torch.float4_e2m1fn_x2: "U8"}


def dequantize(matrix: PackedMatrix) -> torch.Tensor:
    """Return the float32 values. Both kernels are tested against this function."""
    element, codes = matrix.element, torch.from_numpy(matrix.get_row_codes())
    if element.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
    if element.bits <= 8:
        values = torch.from_numpy(element.values)[codes[:, : matrix.columns].int()]
    else:
        values = codes.contiguous().view(TORCH_DTYPES[element.name]).float()
    if matrix.zeros is not None:
        values = values - _expand_grid(matrix.zeros, None, matrix)
    if matrix.scales is not None:
        values = values * _expand_grid(matrix.scales, matrix.scale_table, matrix)
    if matrix.column_scales is not None:
        values = values * torch.from_numpy(matrix.column_scales)
    return values


def round_to_bfloat16(values: torch.Tensor) -> torch.Tensor:
    """Map -0 to 0 and every NaN to one, because decoders and devices disagree on their bits."""
    rounded = values.bfloat16()
    return rounded.masked_fill_(rounded == 0, 0).masked_fill_(rounded.isnan(), torch.nan)


def _expand_grid(grid: np.ndarray, table: np.ndarray | None, matrix: PackedMatrix) -> torch.Tensor:
    """Return, for each value of `matrix`, the value of its cell in `grid`."""
    height, width = matrix.block
    cells = grid[np.asarray(matrix.rows) // height]
    groups = matrix.column_groups
    if groups is None:
        groups = np.arange(matrix.columns) // width
    return torch.from_numpy(cells if table is None else table[cells])[:, torch.from_numpy(groups)]


def to_torch_tensor(stored: RawTensor) -> torch.Tensor:
    """Return a view of the same memory; of its bytes, if torch lacks the dtype."""
    if stored.dtype not in TORCH_DTYPES:
        return torch.from_numpy(stored.data).reshape(*stored.shape[:-1], -1)
    dtype = TORCH_DTYPES[stored.dtype]
    if not stored.data.size:
        return torch.empty(stored.shape, dtype=dtype)
    tensor = torch.frombuffer(stored.data, dtype=dtype)
    if tensor.data_ptr() % dtype.itemsize:
        tensor = torch.frombuffer(stored.data.copy(), dtype=dtype)
    return tensor if len(stored.shape) == 1 else tensor.view(stored.shape)


def to_raw_tensor(tensor: torch.Tensor) -> RawTensor:
    """Return the bytes of `tensor`: a view if it is contiguous and on the CPU."""
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return RawTensor(_STORED_DTYPES[tensor.dtype], tuple(tensor.shape), data)
