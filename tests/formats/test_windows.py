"""A window of rows is parsed to the values that the whole weight has there."""

import random

import numpy as np
import pytest
import torch

from hotslice.formats.definition import to_raw_tensor
from hotslice.formats.kernel import decode_matrix
from hotslice.formats.parsing import parse_weight
from hotslice.formats.schemes import QuantizationSpec
from testbed.quantizers import DEV_QUANTIZERS

ROWS, COLUMNS = 1280, 256


def build_tensors(name):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(ROWS, COLUMNS, generator=generator)

    def draw_words(*shape):
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, generator=generator)

    if name in ("gptq", "awq"):
        shape = (COLUMNS // 8, ROWS) if name == "gptq" else (COLUMNS, ROWS // 8)
        scales = weight.T[:8].half()
        return {"qweight": draw_words(*shape), "qzeros": draw_words(8, ROWS // 8), "scales": scales}
    if name == "float64":
        return {"weight": weight.double()}
    if name == "fused nvfp4":
        return build_tensors("ct_nvfp4") | {"weight_global_scale": torch.tensor([3.0, 5.0])}
    return DEV_QUANTIZERS[name](weight.bfloat16()).tensors


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", [*DEV_QUANTIZERS, "gptq", "awq", "float64", "fused nvfp4"])
def test_a_window_has_the_values_of_the_whole(name, transposed, monkeypatch):
    monkeypatch.setattr("hotslice.formats.pages.BAND_SIZE", 5000)
    tensors, spec = build_tensors(name), QuantizationSpec(bits=8 if "int8" in name else None)
    expected = decode_matrix(parse_weight({r: to_raw_tensor(t) for r, t in tensors.items()}, spec))
    stored = {
        r: to_raw_tensor(t.T if transposed and t.ndim == 2 else t) for r, t in tensors.items()
    }
    generator = random.Random(0)
    bounds = [sorted(generator.sample(range(ROWS + 1), 2)) for _ in range(8)]
    for start, stop in [(0, 1), (ROWS - 1, ROWS), (1030, 1100), *bounds]:
        matrix = parse_weight(stored, spec, transposed=transposed, window=range(start, stop))
        values = decode_matrix(matrix.slice_rows(slice(start, stop)))
        assert np.array_equal(values, expected[start:stop])
