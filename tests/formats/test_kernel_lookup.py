"""Four-bit codes with coded scales, which the kernel rounds by table lookup."""

import numpy as np
import pytest
import torch
import xxhash

from hotslice.formats import kernel
from hotslice.formats.definition import dequantize, round_to_bfloat16
from hotslice.formats.elements import ELEMENTS
from hotslice.formats.packed import PackedMatrix
from hotslice.verify.backends.cpu import measure_matrix


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("element", ["E2M1", "INT4"])
@pytest.mark.parametrize(("scale_element", "global_scale"), [("F8_E4M3", 0.0123), ("F8_E8M0", 1)])
@pytest.mark.parametrize("width", [16, 32, 48])
def test_every_code_under_every_scale_is_as_defined(element, scale_element, global_scale, width):
    generator, column_count = np.random.default_rng(0), 5 * width
    codes = generator.integers(256, size=(512, column_count // 2), dtype=np.uint8)
    codes[:256, :8] = np.arange(0x10, 0x100, 0x22)
    codes[256:] = 0 if element == "E2M1" else 0x88  # Zero stays finite under the largest scale.
    scales = generator.integers(60, 120, size=(512, 5), dtype=np.uint8)
    scales[:, 0] = np.arange(512) % 256
    table = ELEMENTS[scale_element].values * np.float32(global_scale)
    matrix = PackedMatrix(
        "", ELEMENTS[element], codes, range(512), column_count, (1, width), scales, table
    )
    values = dequantize(matrix)
    expected = round_to_bfloat16(values).view(torch.uint16).numpy()
    expected_squares = values.square().sum(1).numpy()
    is_finite = np.isfinite(expected_squares)

    np.testing.assert_array_equal(kernel.decode_matrix(matrix, bfloat16=True), expected)
    for hashed in (True, False):
        sums, digest = measure_matrix(matrix, matrix, np.zeros(512, bool), hashed)
        assert digest == (xxhash.xxh3_128_hexdigest(expected.tobytes()) if hashed else None)
        squares = sums[:, kernel.SOURCE_SQUARES]
        np.testing.assert_array_equal(np.isfinite(squares), is_finite)
        np.testing.assert_allclose(squares[is_finite], expected_squares[is_finite], 1e-5, 1e-37)
