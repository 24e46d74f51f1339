"""The rounding error that a dequantized weight keeps from its earlier format."""

from typing import NamedTuple

import numpy as np

from hotslice.formats.elements import ELEMENTS, Element


class PriorRounding(NamedTuple):
    element_name: str
    is_gptq: bool
    spans_rows: bool  # whether several rows shared a scale

    @property
    def element(self) -> Element:
        return ELEMENTS[self.element_name]

    def estimate_squared_scales(self, values: np.ndarray) -> np.ndarray:
        """Each row's sum of squared scales, if its largest value had the largest code."""
        peaks = np.abs(values).max(axis=1).astype(np.float64)
        if self.spans_rows:
            peaks[:] = peaks.max()
        codes = self.element.values
        return np.square(peaks / codes[np.isfinite(codes)].max()) * values.shape[1]
