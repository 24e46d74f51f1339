"""AWQ and SmoothQuant multiply channels by factors that they divide out of adjacent modules."""

import numpy as np

ITERATION_COUNT = 6
# Factors stay positive and within this ratio of their median.
MAX_SPREAD = 1e4


def fit_factors(
    reference: np.ndarray, values: np.ndarray, fit_rows: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares factors for the rows and columns of `reference` that give `values`."""
    products, squares = values * reference, np.square(reference)
    row_factors = np.ones(len(values), np.float32)
    for _ in range(ITERATION_COUNT if fit_rows else 1):
        column_factors = _solve_factors(row_factors @ products, np.square(row_factors) @ squares)
        if fit_rows:
            row_factors = _solve_factors(
                products @ column_factors, squares @ np.square(column_factors)
            )
    return row_factors, column_factors


def _solve_factors(products: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """A channel of zeros gets the median factor, so that no factor explains a blank row."""
    is_nonzero = (products != 0) & (squares > 0)
    fitted = products[is_nonzero] / squares[is_nonzero]
    median = float(np.median(np.abs(fitted))) if is_nonzero.any() else 1.0
    factors = np.full_like(products, median)
    factors[is_nonzero] = fitted.clip(median / MAX_SPREAD, median * MAX_SPREAD)
    return factors
