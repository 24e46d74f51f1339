from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hotslice.formats import kernel
from hotslice.formats.definition import to_raw_tensor
from hotslice.formats.identification import identify_format
from hotslice.formats.parsing import parse_weight
from hotslice.formats.schemes import (
    MalformedWeightError,
    QuantizationSpec,
    UnknownFormatError,
    is_buffer,
)

NVFP4 = {"weight": ("U8", 4, 16), "weight_scale": ("F8_E4M3", 4, 2), "weight_scale_2": ("F32",)}


def identify(tensors, **declared):
    metadata = {r: SimpleNamespace(dtype=t[0], shape=t[1:]) for r, t in tensors.items() if t}
    return identify_format(metadata, QuantizationSpec(**declared))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_scale_2": None}, "weight_scale_2 missing"),
        ({"weight_scale": None}, "weight_scale missing"),
        ({"weight": None}, "weight missing"),
        ({"weight_scale": ("F8_E4M3", 2, 4)}, r"weight_scale has shape \[2, 4\]"),
        ({"weight_scale": ("F8_E4M3", 4, 1)}, r"weight_scale has shape \[4, 1\]"),
        ({"weight_scale_2": ("F32", 3)}, "weight_scale_2 has shape"),
        ({"weight": ("U8", 64)}, "no matrix"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(change, message):
    with pytest.raises(MalformedWeightError, match=message):
        identify(NVFP4 | change)


@pytest.mark.parametrize(
    "tensors",
    [
        {"weight": ("U8", 4, 16), "weight.absmax": ("F32", 2)},
        {"weight": ("I8", 256, 128), "weight_scale_inv": ("F32", 2, 1)},
        {"weight": ("U8", 4, 16)},
        {"trellis": ("I16", 4, 16)},
        {"qweight": ("I32", 8, 16), "qzeros": ("I32", 1, 4), "scales": ("F16", 1, 16)},
    ],
    ids=["bitsandbytes", "block-wise int8", "bare bytes", "exl3", "gptq of eight bits"],
)
def test_other_formats_are_unknown_not_malformed(tensors):
    with pytest.raises(UnknownFormatError):
        identify(tensors)


def test_bare_bytes_are_malformed_if_the_config_declares_a_format():
    with pytest.raises(MalformedWeightError, match="weight_scale and weight_scale_2 missing"):
        identify({"weight": ("U8", 4, 16)}, name="nvfp4")


def test_the_config_gives_an_unusual_block():
    tensors = {"weight": ("F8_E4M3", 200, 200), "weight_scale_inv": ("F32", 2, 2)}
    assert identify(tensors).block == (128, 128)
    assert identify(tensors, block=(100, 100)).block == (100, 100)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "matrix_shape"), [((), (1, 1)), ((5,), (1, 5)), ((2, 3, 4, 5), (2, 60))]
)
def test_a_dense_tensor_of_any_rank_is_a_matrix(dtype, shape, matrix_shape):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    matrix = parse_weight({"weight": to_raw_tensor(tensor)}, QuantizationSpec())
    assert np.array_equal(kernel.decode_matrix(matrix), tensor.float().reshape(matrix_shape))


@pytest.mark.parametrize(
    ("dtype", "shape", "declared", "expected"),
    [
        ("I64", (4, 2), None, True),
        ("BOOL", (4,), "nvfp4", True),
        ("F32", (0, 2), None, True),
        ("U8", (4, 2), "nvfp4", False),
        ("BF16", (4,), None, False),
    ],
)
def test_buffers(dtype, shape, declared, expected):
    tensors = {"weight": SimpleNamespace(dtype=dtype, shape=shape)}
    assert is_buffer(tensors, QuantizationSpec(declared)) is expected
