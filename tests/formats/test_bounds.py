"""No header makes the kernel index outside an array.

Compiled code does not check indices, so the kernel's Python source runs here on numpy arrays,
which do. Each vector intrinsic is replaced by one that indexes the same elements.
"""

import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from numba.extending import is_jitted

from hotslice.formats import kernel
from hotslice.formats.dtypes import DTYPE_BITS
from hotslice.formats.intrinsics import LANES
from hotslice.formats.packed import RawTensor
from hotslice.formats.parsing import parse_weight
from hotslice.formats.schemes import (
    SCHEMES,
    MalformedWeightError,
    QuantizationSpec,
    UnknownFormatError,
)


def index_lanes(codes, table, values, start, zero, scale):
    columns = np.arange(start, start + LANES)
    values[columns] = table[codes[columns // 2 if table.dtype == np.uint64 else columns]]


def index_lookup_lanes(codes, tables, index, rounded, start):
    columns = np.arange(start, start + LANES)
    rounded[columns] = tables[index, 1, codes[columns // 2] & 15]
    return 0


def index_rounded_lanes(values, rounded, start):
    columns = np.arange(start, start + LANES)
    rounded[columns] = values[columns].view(np.uint32) >> 16


@pytest.fixture(autouse=True)
def interpret_kernel(monkeypatch):
    for name, function in list(vars(kernel).items()):
        if is_jitted(function):
            monkeypatch.setattr(kernel, name, function.py_func)
    monkeypatch.setattr(kernel, "decode_lanes", index_lanes)
    monkeypatch.setattr(kernel, "has_byte_shuffle", lambda: True)
    monkeypatch.setattr(kernel, "look_up_lanes", index_lookup_lanes)
    monkeypatch.setattr(kernel, "round_lanes", index_rounded_lanes)
    monkeypatch.setattr(kernel, "convert_to_float", np.float32)
    monkeypatch.setattr(kernel, "prefetch_item", lambda *_: None)


def generate_tensors(scheme, generator):
    """Random shapes, many of which are valid for the scheme or off by one."""
    rows, columns = generator.choice([1, 8, 16]), generator.choice([1, 2, 4, 8, 16, 32, 64])
    outer = [1, 1, rows, rows, rows, rows - 1, rows // 4, rows // 8, rows * 8, columns]
    inner = [1, 1, 1, 2, columns, columns // 8, columns // 16, columns * 8]
    tensors = {}
    for name, role in scheme.roles.items():
        if role.required or generator.random() < 0.2:
            dtype = generator.choice(role.dtypes)
            shape = (generator.choice(outer), generator.choice(inner))[: generator.randint(0, 6)]
            if role == scheme.codes:
                shape = (rows, 1, columns) if name == "blocks" else (rows, columns)
            size = math.prod(shape) * DTYPE_BITS[dtype] // 8
            tensors[name] = RawTensor(dtype, shape, np.zeros(size, np.uint8))
    return tensors


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.name)
def test_every_accepted_header_is_decoded_within_bounds(scheme):
    generator, outcomes = random.Random(0), Counter()
    while outcomes["decoded"] < 15 and outcomes.total() < 20_000:
        block = generator.choice([None, (1, 8), (2, 16)])
        declared = QuantizationSpec(bits=scheme.integer_bits, block=block)
        try:
            matrix = parse_weight(generate_tensors(scheme, generator), declared)
        except (MalformedWeightError, UnknownFormatError):
            outcomes["rejected"] += 1
        else:
            assert kernel.decode_matrix(matrix).shape == matrix.shape
            assert kernel.decode_matrix(matrix, bfloat16=True).shape == matrix.shape
            outcomes["decoded"] += 1
    assert outcomes["decoded"] == 15


@pytest.mark.parametrize("columns", [24, 32])
@pytest.mark.parametrize("field", ["codes", "scales"])
def test_a_truncated_array_is_detected(field, columns):
    tensors = {
        "weight": RawTensor("F8_E4M3", (2, columns), np.zeros(2 * columns, np.uint8)),
        "weight_scale": RawTensor("F32", (2, 1), np.zeros(8, np.uint8)),
    }
    matrix = parse_weight(tensors, QuantizationSpec())
    truncated = matrix.codes[:, :-1] if field == "codes" else matrix.scales[:-1]
    with pytest.raises(IndexError):
        kernel.decode_matrix(replace(matrix, **{field: truncated}))
