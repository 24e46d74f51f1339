"""Numbers, lists and errors as messages and summaries put them."""

from collections.abc import Iterable
from itertools import groupby


def format_ranges(numbers: Iterable[int], limit: int = 24) -> str:
    """Numbers as a short text such as "0-3, 7"."""
    runs = []
    for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(runs) > limit:
        runs[limit - 1 : -1] = ["..."]
    return ", ".join(runs) or "none"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_list(items: Iterable[object], limit: int = 8) -> str:
    """A list as a short text such as "a, b and 3 more"."""
    items = list(items)
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + rest


def format_single_line(error: BaseException) -> str:
    return " ".join(str(error).split())
