"""The torch definition against the quantizers' libraries, and the kernel against the definition."""

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from hotslice.formats import kernel
from hotslice.formats.definition import TORCH_DTYPES, dequantize, round_to_bfloat16, to_raw_tensor
from hotslice.formats.elements import ELEMENTS
from hotslice.formats.parsing import parse_weight
from hotslice.formats.quantization_config import QuantizationConfig
from hotslice.formats.schemes import QuantizationSpec
from hotslice.verify.backends import cpu
from testbed.gpu import LAYOUTS, MatrixLayout, make_matrix
from testbed.quantizers import DEV_QUANTIZERS, QUANTIZERS

INSTALLED = [*DEV_QUANTIZERS, *(name for name in QUANTIZERS if name.startswith("modelopt"))]


def build_matrix(declared=None, **tensors):
    return parse_weight(
        {role: to_raw_tensor(t) for role, t in tensors.items()}, declared or QuantizationSpec()
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantizer", INSTALLED)
def test_values_are_those_of_the_quantizers_library(quantizer):
    weight = 0.02 * torch.randn(256, 384, generator=torch.Generator().manual_seed(0))
    quantized = QUANTIZERS[quantizer](weight.bfloat16())
    declared = QuantizationConfig([{"quantization_config": quantized.config}], {}).get_spec(
        "model.layers.0.mlp.up"
    )
    matrix = build_matrix(declared, **quantized.tensors)
    assert matrix.format == declared.name
    assert torch.equal(dequantize(matrix), quantized.dequantized)
    assert np.array_equal(kernel.decode_matrix(matrix), quantized.dequantized.numpy())


@pytest.mark.parametrize("name", ["F8_E4M3", "F8_E5M2", "F8_E8M0"])
def test_tables_are_torchs(name):
    expected = torch.arange(256, dtype=torch.uint8).view(TORCH_DTYPES[name]).float()
    np.testing.assert_array_equal(ELEMENTS[name].values, expected.numpy())


def test_the_low_nibble_is_the_even_column():
    matrix = build_matrix(
        weight=torch.tensor([[0x21, 0xF7] + [0] * 6], dtype=torch.uint8),
        weight_scale=torch.tensor([[2.0]]).to(torch.float8_e4m3fn),
        weight_scale_2=torch.tensor(0.25),
    )
    assert kernel.decode_matrix(matrix)[0, :4].tolist() == [0.25, 0.5, 3.0, -3.0]


def test_edge_blocks_keep_their_size():
    matrix = build_matrix(
        weight=torch.ones(130, 129).to(torch.float8_e4m3fn),
        weight_scale_inv=torch.tensor([[1.0, 2.0], [3.0, 4.0]]),
    )
    assert kernel.decode_matrix(matrix)[127:129, 127:].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("packing", ["awq", "gptq"])
def test_column_major_words(packing):
    generator = np.random.default_rng(0)
    codes, zeros = generator.integers(0, 16, (16, 32)), generator.integers(1, 16, (16, 2))
    scales = generator.uniform(1, 2, (16, 2)).astype(np.float16)
    groups = generator.permutation(32) // 16 if packing == "gptq" else np.arange(32) // 16
    order = [0, 2, 4, 6, 1, 3, 5, 7] if packing == "awq" else range(8)

    def pack(values):
        words = sum(values[:, source::8] << 4 * index for index, source in enumerate(order))
        return torch.from_numpy(words.astype(np.uint32).view(np.int32))

    tensors = {"qweight": pack(codes.T), "qzeros": pack(zeros.T)}
    if packing == "gptq":
        g_idx = torch.from_numpy(groups).int()
        tensors = {"qweight": pack(codes).T, "qzeros": pack(zeros.T - 1), "g_idx": g_idx}
    matrix = build_matrix(**tensors, scales=torch.from_numpy(scales.T))
    expected = (codes - zeros[:, groups]) * scales[:, groups].astype(np.float32)
    assert matrix.format == packing
    assert np.array_equal(kernel.decode_matrix(matrix), expected)


@st.composite
def matrices(draw, row_count, column_count):
    layout = draw(st.sampled_from(list(LAYOUTS.values())))
    if layout.block:
        layout = MatrixLayout(
            layout.element,
            draw(st.sampled_from([(1, 16), (1, 32), (4, 48), (3, 5), (1, column_count)])),
            draw(st.sampled_from([None, "F8_E4M3"])),
            tuple(draw(st.sets(st.sampled_from(["zeros", "column_groups", "column_scales"])))),
        )
    step, seed = draw(st.sampled_from([1, 2])), draw(st.integers(0, 1 << 30))
    return make_matrix(layout, row_count * step + 3, column_count, seed).slice_rows(
        slice(3, None, step)
    )


def sum_squared_scales(matrix):
    mean = np.ones(len(matrix.rows))
    if matrix.scales is not None:
        cells = matrix.scales[np.asarray(matrix.rows) // matrix.block[0]]
        cells = cells if matrix.scale_table is None else matrix.scale_table[cells]
        mean = np.square(cells).mean(1, dtype=np.float64)
    if matrix.column_scales is not None:
        mean *= np.square(matrix.column_scales).mean()
    return mean * matrix.columns


@settings(max_examples=300)
@given(st.data(), st.integers(1, 9), st.sampled_from([1, 7, 16, 48, 100, 160]))
def test_the_kernel_agrees_with_the_definition(data, row_count, column_count):
    source, reference = (data.draw(matrices(row_count, column_count)) for _ in range(2))
    compared = np.array(data.draw(st.lists(st.booleans(), min_size=row_count, max_size=row_count)))
    values, expected = (dequantize(matrix).double().numpy() for matrix in (source, reference))
    assert np.array_equal(kernel.decode_matrix(source), values)

    sums, digest = cpu.measure_matrix(source, reference, compared, True)
    dtype = TORCH_DTYPES[source.element.name] if source.is_dense else None
    hashed = dequantize(source).to(dtype) if dtype else round_to_bfloat16(dequantize(source))
    assert digest == xxhash.xxh3_128_hexdigest(hashed.view(torch.uint8).numpy().tobytes())
    assert digest == cpu.compute_value_digest(source)
    errors = np.abs(values - expected)
    expected_sums = {
        kernel.SOURCE_SQUARES: np.square(values).sum(1),
        kernel.SOURCE_SQUARED_SCALES: sum_squared_scales(source),
        kernel.REFERENCE_SQUARES: np.square(expected).sum(1),
        kernel.REFERENCE_SQUARED_SCALES: sum_squared_scales(reference),
        kernel.DOT_PRODUCT: (values * expected).sum(1),
        kernel.SQUARED_ERROR: np.square(errors).sum(1),
        kernel.ABSOLUTE_ERROR: errors.sum(1),
        kernel.LARGEST_ERROR: errors.max(1),
    }
    magnitude = np.sqrt(sums[:, kernel.SOURCE_SQUARES] * sums[:, kernel.REFERENCE_SQUARES]).max()
    for index, column in expected_sums.items():
        np.testing.assert_allclose(sums[compared, index], column[compared], 1e-4, 1e-5 * magnitude)
    np.testing.assert_allclose(
        sums[:, kernel.SOURCE_SQUARES], expected_sums[kernel.SOURCE_SQUARES], 1e-4
    )


def test_two_encodings_of_the_same_values_have_one_digest():
    codes = torch.randint(0, 256, (300, 256), generator=torch.Generator().manual_seed(0)).byte()
    scales = torch.full((300, 32), 0.5).to(torch.float8_e4m3fn)
    modelopt = build_matrix(weight=codes, weight_scale=scales, weight_scale_2=torch.tensor(0.25))
    values = round_to_bfloat16(dequantize(modelopt))
    others = [
        build_matrix(
            weight_packed=codes, weight_scale=scales, weight_global_scale=torch.tensor([4.0])
        ),
        build_matrix(weight=codes, weight_scale=torch.full((300, 16), 124, dtype=torch.uint8)),
        build_matrix(weight=values),
    ]
    expected = xxhash.xxh3_128_hexdigest(values.view(torch.uint8).numpy().tobytes())
    assert [cpu.compute_value_digest(matrix) for matrix in (modelopt, *others)] == [expected] * 4


def test_nan_survives_rounding_whatever_its_bits():
    scale = torch.tensor([-1], dtype=torch.int32).view(torch.float32)
    matrix = build_matrix(weight=torch.ones(2, 32).to(torch.float8_e4m3fn), weight_scale=scale)
    rounded = torch.from_numpy(kernel.decode_matrix(matrix, bfloat16=True)).view(torch.bfloat16)
    assert rounded.isnan().all()


def test_a_nan_has_the_digest_of_the_definition():
    weight = torch.ones(4, 64).to(torch.float8_e4m3fn)
    matrix = build_matrix(weight=weight, weight_scale=torch.tensor([[1], [torch.nan], [2], [3]]))
    rounded = round_to_bfloat16(dequantize(matrix)).view(torch.uint8).numpy()
    assert cpu.compute_value_digest(matrix) == xxhash.xxh3_128_hexdigest(rounded.tobytes())
