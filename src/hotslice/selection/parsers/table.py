"""A table of text cells, and parsers for the cells."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from hotslice.errors import HotsliceError
from hotslice.selection.parsers import names
from hotslice.selection.parsers.names import format_value, parse_number

_ID_SEPARATOR = re.compile(r"[\s,;|]+")
_DIGIT_GROUPS = re.compile(r"-?[1-9]\d{0,2}(?:[.,]\d{3})*")
_FLAG_ALIASES = {"y": "1", "n": "0", "t": "1", "f": "0", "on": "1", "off": "0"}


@dataclass(frozen=True)
class Table:
    """Text cells under a header. No row is shorter than the header.

    Attributes:
        line_numbers: The line of each row. None for records, whose numbers have no locale.
    """

    header: list[str]
    rows: list[list[str]]
    line_numbers: Sequence[int] | None = None

    def get_column(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def parse_column[T](self, column: int, parser: Callable[[str], T]) -> list[T]:
        parser, values = cache(parser), []
        try:
            for row in self.rows:
                values.append(parser(row[column]))
        except HotsliceError as error:
            raise self.make_error(len(values), f"column `{self.header[column]}`: {error}") from None
        return values

    def make_error(self, row: int, message: str) -> HotsliceError:
        location = f"line {self.line_numbers[row]}" if self.line_numbers else f"record {row + 1}"
        return HotsliceError(f"{location}, {message}")

    def require_no_extra_cells(self) -> None:
        for index, row in enumerate(self.rows):
            if len(row) > len(self.header):
                raise self.make_error(
                    index,
                    f"has {len(row)} cells under a header of {len(self.header)}. "
                    "Name every column, and quote any cell that contains the delimiter.",
                )


def split_ids(cell: str) -> list[str]:
    return [item for item in _ID_SEPARATOR.split(cell.strip("[]() ")) if item]


def parse_routed_ids(cell: str) -> list[int]:
    """Parse a cell of a routing trace, in which -1 is padding."""
    if not cell:
        raise HotsliceError("the cell is empty. Write an id, or -1 for none.")
    return [expert for expert in map(names.parse_expert, split_ids(cell)) if expert != -1]


def parse_number_or_flag(cell: str) -> float | None:
    return parse_number(_FLAG_ALIASES.get(cell.lower(), cell).replace(",", "."))


def parse_flag(cell: str) -> bool:
    if (value := parse_number_or_flag(cell)) not in (0, 1):
        raise HotsliceError(f"{format_value(cell)} is not a flag. Write 1 or 0, or true or false.")
    return bool(value)


def make_number_parser(
    cells: Iterable[str], *, may_be_count: bool = False, has_locale: bool = True
) -> Callable[[str], float]:
    """Return a parser for `cells`, which together determine the decimal separator.

    If every cell fits digit grouping, `1,234` is ambiguous. `1.234` is too if it may be a count,
    or if its order relative to another cell, such as `999`, depends on the interpretation.
    """
    distinct = set(cells) - {"", "0"}
    has_decimal_comma = not any("." in cell and "," not in cell for cell in distinct)
    may_be_grouped = has_locale and all(map(_DIGIT_GROUPS.fullmatch, distinct))
    is_point_ambiguous = may_be_count or any(cell.lstrip("-").isdigit() for cell in distinct)

    def parse_cell(cell: str) -> float:
        if may_be_grouped and ("," in cell or ("." in cell and is_point_ambiguous)):
            raise HotsliceError(
                f"{format_value(cell)} could be thousands or a decimal. "
                "Save it with no thousands separator, or with four decimals."
            )
        number = parse_number(cell.replace(",", ".") if has_decimal_comma else cell)
        if number is None:
            raise HotsliceError(
                f"{format_value(cell)} is not a number. "
                "Write one like 1234.5, with no digit grouping."
            )
        return number

    return parse_cell
