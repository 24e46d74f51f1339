"""The number types that codes and scales are stored in, each as a table of its values."""

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

_INTEGER_ERROR = 12**-0.5  # the RMS of an error that is uniform over one step


@dataclass(frozen=True, eq=False)
class Element:
    """Rounding to it leaves an RMS error near hypot(relative * value, absolute * scale)."""

    name: str
    bits: int
    values: np.ndarray  # indexed by code; empty if the code is the high bits of a float32
    relative: float = 0.0
    absolute: float = 0.0


def _build_element(
    name: str, bits: int, dtype: type, relative: float = 0.0, absolute: float = 0.0
) -> Element:
    codes = np.arange(1 << bits, dtype=np.uint16 if bits > 8 else np.uint8)
    return Element(name, bits, codes.view(dtype).astype(np.float32), relative, absolute)


def _build_offset_integer(name: str, bits: int) -> Element:
    """An integer that is stored unsigned, with half of its range added."""
    values = np.arange(1 << bits, dtype=np.float32) - (1 << (bits - 1))
    return Element(name, bits, values, absolute=_INTEGER_ERROR)


ELEMENTS = {
    element.name: element
    for element in (
        _build_offset_integer("INT4", 4),
        _build_offset_integer("UINT8", 8),
        _build_element("SINT4", 4, ml_dtypes.int4, absolute=_INTEGER_ERROR),
        _build_element("INT8", 8, np.int8, absolute=_INTEGER_ERROR),
        _build_element("E2M1", 4, ml_dtypes.float4_e2m1fn, 0.09, 0.125),
        _build_element("F8_E4M3", 8, ml_dtypes.float8_e4m3fn, 0.027, 2**-9 * _INTEGER_ERROR),
        _build_element("F8_E5M2", 8, ml_dtypes.float8_e5m2, 0.054, 2**-16 * _INTEGER_ERROR),
        _build_element("F8_E8M0", 8, ml_dtypes.float8_e8m0fnu),
        _build_element("F16", 16, np.float16, 0.0003, 2**-24),
        Element("BF16", 16, np.empty(0, np.float32), relative=0.002),
        Element("F32", 32, np.empty(0, np.float32)),
    )
}


@cache
def build_pair_table(element: Element) -> np.ndarray:
    """For a four-bit element, the two float32 values of each byte as one 64-bit word."""
    if element.bits != 4:
        return np.empty(0, np.uint64)
    high, low = np.divmod(np.arange(256), 16)
    return np.stack([element.values[low], element.values[high]], axis=1).view(np.uint64).ravel()
