"""Random matrices in every layout that the kernels distinguish, made without any quantizer."""

import os
from typing import NamedTuple

import numpy as np
import torch

from hotslice.formats.definition import TORCH_DTYPES
from hotslice.formats.elements import ELEMENTS
from hotslice.formats.packed import PackedMatrix

# Triton's interpreter runs the GPU kernel on CPU tensors.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TRITON_DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")
_WHOLE = 1 << 20


class MatrixLayout(NamedTuple):
    element: str
    block: tuple[int, int] | None = None  # None for a dense matrix
    scale_element: str | None = None  # None for float32 scales
    optional_arrays: tuple[str, ...] = ()


LAYOUTS = {
    "nvfp4": MatrixLayout("E2M1", (1, 16), "F8_E4M3"),
    "nvfp4-smoothed": MatrixLayout("E2M1", (1, 16), "F8_E4M3", ("column_scales",)),
    "mxfp4": MatrixLayout("E2M1", (1, 32), "F8_E8M0"),
    "mxfp8": MatrixLayout("F8_E4M3", (1, 32), "F8_E8M0"),
    "fp8-tensor": MatrixLayout("F8_E4M3", (_WHOLE, _WHOLE)),
    "fp8-channel": MatrixLayout("F8_E5M2", (1, _WHOLE)),
    "fp8-block": MatrixLayout("F8_E4M3", (4, 128)),
    "fp8-odd-block": MatrixLayout("F8_E4M3", (3, 5)),
    "int4": MatrixLayout("INT4", (1, 32)),
    "int4-asymmetric": MatrixLayout("INT4", (1, 128), None, ("zeros",)),
    "int4-reordered": MatrixLayout("INT4", (1, 32), None, ("zeros", "column_groups")),
    "w4afp8": MatrixLayout("SINT4", (1, 128)),
    "int8": MatrixLayout("INT8", (1, _WHOLE)),
    "int8-packed": MatrixLayout("UINT8", (1, 32), None, ("zeros",)),
    "bf16": MatrixLayout("BF16"),
    "bf16-smoothed": MatrixLayout("BF16", optional_arrays=("column_scales",)),
    "f16": MatrixLayout("F16"),
    "f32": MatrixLayout("F32"),
}


def make_matrix(
    layout: str | MatrixLayout, row_count: int, column_count: int, seed: int = 0
) -> PackedMatrix:
    """Return a matrix of finite random values."""
    name, block, scale_element, optional_arrays = LAYOUTS.get(layout, layout)
    element, generator = ELEMENTS[name], np.random.default_rng(seed)
    arrays = {"column_scales": generator.uniform(0.5, 2, column_count).astype(np.float32)}
    fields = {}
    if block is None:
        values = torch.from_numpy(generator.standard_normal((row_count, column_count), np.float32))
        codes = values.to(TORCH_DTYPES[name]).view(torch.uint8).numpy()
    else:
        row_size = -(-column_count * element.bits // 8)
        codes = generator.integers(256, size=(row_count, row_size), dtype=np.uint8)
        if name.startswith("F8"):
            codes &= 0xBF  # neither NaN nor infinite
        grid = -(-row_count // block[0]), -(-column_count // block[1])
        fields = {"block": block, "scales": generator.uniform(0.1, 1, grid).astype(np.float32)}
        if scale_element:
            lowest = {"F8_E4M3": 50, "F8_E8M0": 120}[scale_element]
            fields["scales"] = generator.integers(lowest, lowest + 8, grid, np.uint8)
            fields["scale_table"] = ELEMENTS[scale_element].values * np.float32(0.37)
        arrays["zeros"] = generator.integers(-8, 8, grid).astype(np.float32)
        arrays["column_groups"] = generator.integers(0, grid[1], column_count, np.int32)
    fields |= {array: arrays[array] for array in optional_arrays}
    return PackedMatrix(name, element, codes, range(row_count), column_count, **fields)
