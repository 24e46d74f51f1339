"""Read CSV, TSV and space-separated text with pandas."""

import io
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from hotslice.errors import HotsliceError
from hotslice.formatting import format_single_line
from hotslice.selection.inventory import Inventory
from hotslice.selection.parsers.candidates import ROOT_FIELD, CandidateField
from hotslice.selection.parsers.columns import find_table_candidates
from hotslice.selection.parsers.documents import MIB, read_text
from hotslice.selection.parsers.names import format_value, is_layer, is_layer_column, parse_number
from hotslice.selection.parsers.rows import UNLABELED_PAIRS_MESSAGE, parse_rows
from hotslice.selection.parsers.table import Table, make_number_parser

MAX_TABLE_BYTES = 64 * MIB
MAX_LINES = 1_000_000
MAX_COLUMNS = 4096
MAX_CELLS = 10_000_000
MAX_TITLE_LINES = 50
MAX_HEADERLESS_ROWS = 1000

_DELIMITERS = "\t;,| "
_TOTAL_LABELS = frozenset({"total", "totals", "grand total", "sum"})
# Spreadsheet errors, such as #N/A and #DIV/0!, are invalid cells and not comments.
_COMMENT = re.compile(r'[\s"]*#(?!N/A|[A-Z/0]+[!?]|#+(?:[\t;,|"]|$))')
_SEPARATOR_ROW = re.compile(r"[-=_:]*")
_SIZE_MESSAGE = (
    f"a table may have {MAX_LINES:,} lines, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. "
    "Aggregate it into the columns layer, expert and count."
)


def find_text_table_candidates(path: Path, inventory: Inventory) -> list[CandidateField]:
    text = read_text(path, MAX_TABLE_BYTES)
    if "\0" in text:  # pandas would truncate the cell silently.
        raise HotsliceError("it has NUL bytes, so it is corrupt or not text. Save it as UTF-8.")
    lines = text.removesuffix("\n").split("\n", MAX_LINES)
    if len(lines) > MAX_LINES:
        raise HotsliceError(_SIZE_MESSAGE)
    comments = list(filter(_COMMENT.match, lines[:MAX_TITLE_LINES]))
    lines = ["" if _COMMENT.match(line) else line for line in lines]
    # The delimiter is the one that separates a `layer` column name from its neighbors.
    for delimiter in _DELIMITERS:
        if (start := _find_header(lines[:MAX_TITLE_LINES], delimiter)) is not None:
            candidates = find_table_candidates(_read_table(lines, delimiter, start), inventory)
            break
    else:
        start, candidates = 0, [_make_headerless_candidate(lines, inventory)]
    title = " ".join([*comments, *lines[: start or 0]])
    return [replace(each, annotation=f"{title} {each.annotation}".strip()) for each in candidates]


def _find_header(lines: list[str], delimiter: str) -> int | None:
    """Return the index of the header. If a title also matches, the header is the later line."""
    header_index = None
    for index, line in enumerate(lines):
        cells = [cell for part in line[:100_000].split(delimiter) if (cell := part.strip(' \t"'))]
        if len(cells) > 1 and any(len(cell) < 32 and is_layer_column(cell) for cell in cells):
            header_index = index
        elif cells and (header_index is not None or sum(map(is_layer, cells)) * 2 > len(cells) > 1):
            break  # A data row is never part of the title.
    return header_index


def _read_rows(lines: list[str], delimiter: str, start: int = 0) -> dict[int, list[str]]:
    """Return the non-empty rows from index `start` by line number, without trailing empty cells."""
    import pandas as pd

    lines = lines[start:]
    if delimiter == " ":
        lines = [" ".join(line.split()) for line in lines]
    width = 1 + max(line.count(delimiter) for line in lines)
    if width > MAX_COLUMNS or width * len(lines) > MAX_CELLS:
        raise HotsliceError(_SIZE_MESSAGE)
    try:
        # The first row sets the width, and the padding makes pandas count lines as the file does.
        frame = pd.read_csv(
            io.StringIO(delimiter * width + "\n" * (start + 1) + "\n".join(lines)),
            sep=delimiter,
            names=range(width + 1),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        cause = format_single_line(error).rpartition("error: ")[2].replace("row", "line")
        raise HotsliceError(f"it is malformed ({cause}). Check the quotes there.") from None
    rows, line_number = {}, 0
    for row in frame.itertuples(index=False, name=None):
        content = "".join(row)
        if "\n" in content and any(_contains_row(cell, delimiter) for cell in row):
            raise HotsliceError(
                f"line {line_number} opens a quote that extends over the next row. Close it."
            )
        if not _SEPARATOR_ROW.fullmatch(content.strip()):
            rows[line_number] = cells = [cell.strip() for cell in row]
            while not cells[-1]:
                cells.pop()
        line_number += 1 + content.count("\n")
    return rows


def _contains_row(cell: str, delimiter: str) -> bool:
    """Return whether a continuation line of a multiline cell looks like a data row."""
    return any(
        delimiter in line and any(map(is_layer, line.split(delimiter)))
        for line in cell.split("\n")[1:]
    )


def _read_table(lines: list[str], delimiter: str, start: int) -> Table:
    rows = _read_rows(lines, delimiter, start)
    header = rows.pop(start + 1, [])
    layer_column = next((n for n, name in enumerate(header) if is_layer_column(name)), 0)
    body = {}
    for line_number, cells in rows.items():
        cells += [""] * (len(header) - len(cells))
        has_total_label = next(filter(None, cells)).lower() in _TOTAL_LABELS
        if cells != header and not (has_total_label and not is_layer(cells[layer_column])):
            body[line_number] = cells
    return Table(header, list(body.values()), list(body))


def _make_headerless_candidate(lines: list[str], inventory: Inventory) -> CandidateField:
    """A table of numbers without a header must have one row for each MoE layer."""
    text = "".join(lines)
    delimiter = next((each for each in _DELIMITERS if each in text), ",")
    rows = list(_read_rows(lines, delimiter).values())
    remedy = "Start it with a header such as `layer,expert` or `layer,expert,count`."
    for cell in rows[0] if rows else [""]:
        if parse_number(cell) is None:
            raise HotsliceError(
                "it has no header with a `layer` column and an expert column, and is not numeric: "
                f"its first row has {format_value(cell)}. {remedy}"
            )
    if all(len(row) == 2 for row in rows):
        raise HotsliceError(UNLABELED_PAIRS_MESSAGE)
    if len(rows) > MAX_HEADERLESS_ROWS:
        raise HotsliceError(f"it has no header, and far more rows than layers. {remedy}")
    parse_cell = make_number_parser((cell for row in rows for cell in row), may_be_count=True)
    values = [list(map(parse_cell, row)) for row in rows]
    first_column = [row[0] for row in values]
    is_mask = {value for row in values for value in row} <= {0, 1}
    if not is_mask and first_column in (inventory.main_layers, list(range(len(rows)))):
        raise HotsliceError(
            "it has no header, and its first column could be layers or experts. "
            "Start it with the header `layer,experts`, and each row with its layer."
        )
    if values[0] == list(range(len(values[0]))) and len(rows) != len(inventory.main_layers):
        raise HotsliceError("its header has no `layer` column. Add one, with each row's layer.")
    return CandidateField(ROOT_FIELD, partial(parse_rows, values, ROOT_FIELD, inventory))
