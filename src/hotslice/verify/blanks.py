"""A fast scan of stored bytes for runs of one value, which zero-filled storage leaves.

Healthy weights have rows of zeros too, so a blank row is only a reason to read the reference.
"""

import numpy as np

from hotslice.formats.packed import PackedMatrix

# A zeroed 512-byte sector covers one aligned run of codes, wherever it starts.
CODE_RUN_LENGTH = 256
SCALE_RUN_LENGTH = 16
_BATCH_SIZE = 1 << 14


def find_blank_rows(matrix: PackedMatrix) -> np.ndarray:
    """A mask of the matrix's rows that overlap a run of equal codes or of zero scales."""
    rows, height = matrix.rows, matrix.block[0]
    first = rows.start - rows.start % rows.step
    stored = np.asarray(rows)
    codes = matrix.codes[first : first + len(rows) * rows.step]
    blank = _find_runs(codes, CODE_RUN_LENGTH, only_zeros=False)[stored - first]
    cell_rows = slice(first // height, rows[-1] // height + 1)
    for grid in (matrix.scales, matrix.zeros):
        if grid is not None:
            # Many equal scales are normal, but many zeros are not.
            cells = grid[cell_rows]
            if grid is matrix.zeros:  # GPTQ reads a stored zero point of 0 as 1.
                cells = cells > matrix.element.values.min() + 1
            is_zero = _find_runs(cells.view(np.uint8), SCALE_RUN_LENGTH, only_zeros=True)
            blank |= is_zero[stored // height - cell_rows.start]
    return blank


def has_blank_run(codes: np.ndarray) -> bool:
    return bool(_find_runs(codes, CODE_RUN_LENGTH, only_zeros=False).any())


def find_zeroed_rows(matrix: PackedMatrix, blank: np.ndarray) -> list[int]:
    """The `blank` rows with zero codes under varying scales, which no quantizer writes."""
    if matrix.scales is None or matrix.block[0] != 1 or matrix.column_groups is not None:
        return []
    return [
        row
        for row in np.flatnonzero(blank).tolist()
        if not matrix.codes[matrix.rows[row]].any()
        and len(np.unique(matrix.scales[matrix.rows[row]])) > 3
    ]


def _find_runs(data: np.ndarray, run_length: int, only_zeros: bool) -> np.ndarray:
    """A mask of the rows of a byte matrix that overlap a run. A shorter row is a run by itself."""
    row_count, width = data.shape
    run_length = min(run_length, width)
    flat = data.ravel()
    # Probing a few bytes of each candidate excludes nearly all without reading the rest.
    aligned = slice(0, flat.size - run_length, run_length)
    is_equal = flat[1 % run_length :][aligned] == (0 if only_zeros else flat[aligned])
    starts = np.append(np.flatnonzero(is_equal) * run_length, flat.size - run_length)
    values = np.zeros(len(starts), np.uint8) if only_zeros else flat[starts]
    for probe in (run_length // 2, run_length - 1):
        is_equal = flat[starts + probe] == values
        starts, values = starts[is_equal], values[is_equal]

    blank = np.zeros(row_count, bool)
    for first in range(0, len(starts), _BATCH_SIZE):
        batch = slice(first, first + _BATCH_SIZE)
        windows = np.lib.stride_tricks.sliding_window_view(flat, run_length)[starts[batch]]
        runs = starts[batch][(windows == values[batch, None]).all(axis=1)]
        blank[runs // width] = blank[(runs + run_length - 1) // width] = True
    return blank
