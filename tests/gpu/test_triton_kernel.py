"""The GPU kernel against the torch definition and the CPU kernel.

`make test` runs these tests in Triton's interpreter, and `make test-gpu` on a GPU.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
import xxhash

from hotslice.formats import kernel
from hotslice.formats.decoding import decode_with_triton
from hotslice.formats.definition import dequantize, round_to_bfloat16, to_raw_tensor
from hotslice.formats.elements import ELEMENTS
from hotslice.formats.packed import PackedMatrix
from hotslice.formats.parsing import parse_weight
from hotslice.formats.schemes import QuantizationSpec
from hotslice.formats.triton_digest import DeviceDigest
from hotslice.verify.backends import cpu
from hotslice.verify.backends.cuda import CudaBackend
from testbed.gpu import LAYOUTS, TRITON_DEVICE, make_matrix
from testbed.quantizers import DEV_QUANTIZERS

# The interpreter computes with numpy, which warns about NaN and overflow.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# More than one tile, with a partial last block; and a width that cannot be vectorized.
WIDTHS = [1104, 133]


def assert_backends_agree(source, reference, compared, rows_per_chunk=2):
    backend = CudaBackend(TRITON_DEVICE, rows_per_chunk * max(source.columns, 16))
    actual = backend(source, reference, np.array(compared, bool), True)
    expected = cpu.measure_matrix(source, reference, np.array(compared, bool), True)
    assert actual.digest == expected.digest
    # The terms of a sum of products cancel, so its error is relative to the two norms.
    tolerance = 1e-5 * np.abs(expected.sums)
    tolerance[:, kernel.DOT_PRODUCT] = 1e-5 * np.sqrt(
        expected.sums[:, kernel.SOURCE_SQUARES] * expected.sums[:, kernel.REFERENCE_SQUARES]
    )
    is_finite = np.isfinite(expected.sums)
    np.testing.assert_array_equal(np.isfinite(actual.sums), is_finite)
    assert (np.abs(actual.sums - expected.sums) <= tolerance)[is_finite].all()
    return actual


def test_triton_layouts_cover_every_element_type():
    covered = {
        name for layout in LAYOUTS.values() for name in (layout.element, layout.scale_element)
    }
    assert covered - {None} == set(ELEMENTS)


@pytest.mark.parametrize("column_count", WIDTHS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_triton_decodes_as_the_definition(layout, column_count):
    matrix = make_matrix(layout, 7, column_count).slice_rows(slice(1, None, 3))
    assert torch.equal(decode_with_triton(matrix, False, TRITON_DEVICE).cpu(), dequantize(matrix))


@pytest.mark.parametrize("column_count", WIDTHS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_triton_measures_strided_rows_of_a_source(layout, column_count):
    source = make_matrix(layout, 8, column_count).slice_rows(slice(3, None, 2))
    assert_backends_agree(source, make_matrix("bf16", 3, column_count, seed=1), [0, 1, 1])


@pytest.mark.parametrize("column_count", WIDTHS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_triton_measures_some_rows_of_a_reference(layout, column_count):
    reference = make_matrix(layout, 8, column_count, seed=1).slice_rows(slice(3, None, 2))
    assert_backends_agree(make_matrix("nvfp4", 3, column_count), reference, [1, 0, 1], 3)


@pytest.mark.parametrize("column_count", [1, 7, 8])
def test_triton_measures_narrow_matrices(column_count):
    source, reference = (make_matrix(name, 3, column_count) for name in ("int4", "f16"))
    assert_backends_agree(source, reference, [0, 0, 1])


def test_triton_finds_no_error_between_equal_matrices():
    matrix = make_matrix("nvfp4", 2, 1104)
    sums = assert_backends_agree(matrix, matrix, [1, 1]).sums
    assert not sums[:, [kernel.SQUARED_ERROR, kernel.LARGEST_ERROR]].any()


@pytest.mark.parametrize("scale_bits", [0x7FC00000, 0xFFFFFFFF, 0x7F800001, 0x7F800000])
def test_triton_keeps_nan_and_infinity_in_their_row(scale_bits):
    source = make_matrix("fp8-block", 6, 1104)
    source.scales.view(np.uint32)[1, 2] = scale_bits
    source = source.slice_rows(slice(3, 5))
    sums = assert_backends_agree(source, make_matrix("bf16", 2, 1104), [1, 1]).sums
    assert np.isfinite(sums[:, kernel.SOURCE_SQUARES]).tolist() == [True, False]


def test_triton_rounds_ties_subnormals_and_negative_zero_as_torch_does():
    high = np.array([0, 1, 0x7F, 0x80, 0x3F80, 0x3F81, 0x7F7F, 0x7F80, 0x7FFF], np.uint32) << 16
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    bits = np.add.outer(np.array([0, 1 << 31], np.uint32), np.add.outer(high, low).ravel())
    dense = PackedMatrix("f32", ELEMENTS["F32"], bits.view(np.uint8), range(2), bits.shape[1])
    matrix = replace(dense, column_scales=np.ones(dense.columns, np.float32))
    actual = decode_with_triton(matrix, True, TRITON_DEVICE).cpu()
    expected = round_to_bfloat16(torch.from_numpy(bits.view(np.float32)))
    assert torch.equal(actual.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize("offset", [0, 1])
def test_triton_decodes_codes_that_are_on_the_device_already(offset):
    matrix = make_matrix("nvfp4", 5, 1104).slice_rows(slice(1, None, 2))
    memory = torch.zeros(matrix.codes.size + offset, dtype=torch.uint8, device=TRITON_DEVICE)
    codes = memory[offset:].view(matrix.codes.shape).copy_(torch.from_numpy(matrix.codes))
    values = decode_with_triton(replace(matrix, codes=codes), False, TRITON_DEVICE)
    assert torch.equal(values.cpu(), dequantize(matrix))


@pytest.mark.parametrize(
    "sizes",
    [
        [],
        [3],
        [241],
        [2047],
        [2048],
        [2049],
        [2112],
        [2113],
        [3071],
        [40960],
        [1, 3000, 7, 5000, 9],
    ],
    ids=str,
)
def test_triton_digest_is_xxh3(sizes):
    data = np.random.default_rng(0).integers(256, size=sum(sizes) + 1, dtype=np.uint8)
    for offset in (0, 1):
        message = slice(offset, offset + sum(sizes))
        digest = DeviceDigest(sum(sizes))
        for part in torch.from_numpy(data).to(TRITON_DEVICE)[message].split(sizes) if sizes else ():
            digest.update(part)
        assert digest.hexdigest() == xxhash.xxh3_128_hexdigest(data[message].tobytes())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", DEV_QUANTIZERS)
def test_triton_decodes_as_the_quantizers_library(name):
    pytest.importorskip("compressed_tensors")
    weight = 0.02 * torch.randn(256, 384, generator=torch.Generator().manual_seed(0))
    quantized = DEV_QUANTIZERS[name](weight.bfloat16())
    tensors = {role: to_raw_tensor(tensor) for role, tensor in quantized.tensors.items()}
    rows = slice(127, 129)
    matrix = parse_weight(tensors, QuantizationSpec()).slice_rows(rows)
    values = decode_with_triton(matrix, False, TRITON_DEVICE)
    assert torch.equal(values.cpu(), quantized.dequantized[rows])
