"""Find a table's candidates from its column names: pairs, flags, labels, scores or a trace."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial

from hotslice.errors import HotsliceError
from hotslice.formatting import format_ranges
from hotslice.selection.inventory import Inventory
from hotslice.selection.parsers import names
from hotslice.selection.parsers.candidates import ROOT_FIELD, CandidateField, make_invalid_candidate
from hotslice.selection.parsers.names import format_names, format_value, split_words
from hotslice.selection.parsers.table import Table, parse_flag, parse_number_or_flag
from hotslice.selection.parsers.table_parser import TableParser

# A text column with more distinct values than this contains identifiers or free text.
_MAX_LABELS = 8
_NUMBERED_PREFIX = re.compile(r"^(?:expert[_ ]id|experts?|e|top|id)[_ .-]?", re.IGNORECASE)
_DECISIONS = names.KEEP | names.DROP | names.COLD


def find_table_candidates(table: Table, inventory: Inventory) -> list[CandidateField]:
    try:
        return _find_candidates(table, inventory)
    except HotsliceError as error:
        return [make_invalid_candidate(ROOT_FIELD, str(error))]


def _find_candidates(table: Table, inventory: Inventory) -> list[CandidateField]:
    header = [name or f"unnamed column {n + 1}" for n, name in enumerate(table.header)]
    for name, count in Counter(map(str.lower, header)).most_common(1):
        if count > 1:
            raise HotsliceError(f"the column {format_value(name)} is given twice. Remove one.")
    layer_columns = [n for n, name in enumerate(header) if names.is_layer_column(name)]
    if len(layer_columns) != 1:
        raise HotsliceError("its header needs exactly one `layer` column. Rename the others.")
    if not table.rows:
        raise HotsliceError("it has a header but no rows. Add a row for each expert.")
    has_events = any(map(names.is_event_name, header))
    parser = TableParser(replace(table, header=header), inventory, layer_columns[0], has_events)

    numbered: list[tuple[int, int]] = []
    keywords: dict[int, set[str]] = {}
    for column, name in enumerate(header):
        if (number := names.parse_integer(_NUMBERED_PREFIX.sub("", name))) is not None:
            numbered.append((number, column))
        elif not (column in layer_columns or names.is_event_name(name)):
            keywords[column] = split_words(name)
    neutral = names.STOP_WORDS | {"number"}
    expert_columns = [
        n for n, words in keywords.items() if words & {"expert", "experts"} and words <= neutral
    ] or [
        n for n, words in keywords.items() if words & _DECISIONS and words <= neutral | _DECISIONS
    ]
    other_columns = [n for n in keywords if n not in expert_columns]

    if numbered:
        numbers, columns = map(list, zip(*sorted(numbered), strict=True))
        if numbers not in (list(range(len(numbers))), list(range(1, len(numbers) + 1))):
            raise HotsliceError(
                f"its header numbers the columns {format_ranges(numbers)}. "
                "Number them from 0, with no gap."
            )
        candidates = [CandidateField("experts", partial(parser.parse_numbered_columns, columns))]
        other_columns = list(keywords)
    elif len(expert_columns) == 1:
        name = header[expert_columns[0]]
        for other in (header[n] for n in other_columns):
            if split_words(name) & _DECISIONS and names.is_flag_name(other):
                raise HotsliceError(
                    f"both `{name}` and `{other}` decide which rows are selected. "
                    f"Remove `{other}`, or rename `{name}` to `expert`."
                )
        return _find_pair_candidates(parser, expert_columns[0], other_columns)
    elif expert_columns:
        candidates = [
            CandidateField(header[n], partial(parser.parse_ids, n)) for n in expert_columns
        ]
    else:
        raise HotsliceError(
            f"none of its columns ({format_names(header)}) names experts, so it looks like "
            "counts or settings for each layer. Add an `expert` column."
        )
    return candidates + [
        make_invalid_candidate(
            header[column],
            "this column applies to rows of several experts, which is not supported. "
            "Remove it, or write one row for each expert.",
            is_blocking=True,
        )
        for column in other_columns
        if _is_row_modifier(header[column], table.get_column(column))
    ]


def _is_row_modifier(name: str, cells: list[str]) -> bool:
    """Return whether a column may filter or weight the rows, or identify their experts."""
    values = set(map(str.lower, cells))
    is_known = names.is_score_name(name) or names.is_flag_name(name) or name.lower() == "expert"
    is_flag = {parse_number_or_flag(value) for value in values} == {0, 1} and len(cells) > 2
    return len(values) > 1 and (is_known or is_flag or bool(values & _DECISIONS))


def _find_pair_candidates(
    parser: TableParser, expert_column: int, other_columns: list[int]
) -> list[CandidateField]:
    """Return the candidates of a table that has one expert column."""
    candidates = [
        candidate
        for column in other_columns
        for candidate in _find_column_candidates(parser, expert_column, column)
    ]
    if parser.has_events and not any(names.is_count_name(each.name) for each in candidates):
        candidates.append(CandidateField("count", partial(parser.parse_trace, [expert_column])))
    name = parser.table.header[expert_column]
    cells = (cell for n in other_columns for cell in sorted(set(parser.table.get_column(n))))
    ids = CandidateField(
        name,
        partial(parser.parse_ids, expert_column),
        # A column such as `hot_expert` is a selection, regardless of the other columns.
        requires_field=bool(candidates) and not split_words(name) & _DECISIONS,
        annotation=next(filter(names.has_drop_keyword, cells), ""),
    )
    return [*candidates, ids]


def _find_column_candidates(
    parser: TableParser, expert_column: int, column: int
) -> list[CandidateField]:
    """Classify a column as flags, labels or scores. A row index or free text has no candidate."""
    name, cells = parser.table.header[column], parser.table.get_column(column)
    keywords, values = split_words(name), set(map(str.lower, cells))
    numbers = set(map(parse_number_or_flag, values))
    is_index_name = name.isascii() and keywords <= {"id", "index", "unnamed", "column"}
    if is_index_name and all(map(str.isdigit, values)) and len(values) >= min(len(cells), 3):
        return []
    scores = CandidateField(
        name,
        partial(parser.parse_scores, expert_column, column),
        is_unambiguous=not keywords & names.DEVICE,
    )
    if keywords & names.SCORE:
        return [scores]
    is_flag_name = names.is_flag_name(name)
    parse_flags = partial(parser.parse_flags, expert_column, column)
    if values - {""} == {"x"}:
        return [CandidateField(name, partial(parse_flags, bool), is_flag_name)]
    if numbers - {None} <= {0, 1} and (numbers != {None} or keywords & _DECISIONS):
        return [CandidateField(name, partial(parse_flags, parse_flag), is_flag_name)]
    if not values & _DECISIONS:
        if numbers != {None} or keywords & (names.RANK | names.BITS):
            return [scores]
        is_categorical = 1 < len(values) <= _MAX_LABELS and not keywords & names.FREE_TEXT
        if not (is_flag_name or is_categorical or (keywords & names.LABEL and "" in values)):
            return []
    # An unknown label may be a misspelled `keep`, so the user must choose among the labels.
    unknown = sorted(values - _DECISIONS - {"warm"})
    labels = [
        CandidateField(
            f"{name}.{label}",
            partial(parse_flags, partial(_has_label, label)),
            requires_field=bool(unknown) or label == "warm",
        )
        for label in sorted(values - {""})[: _MAX_LABELS**2]
    ]
    if not unknown:
        return labels
    message = (
        f"this column may decide which rows are selected, but {format_value(unknown[0])} is not a "
        "known flag. Write 1 or 0 in every row, or set `field` to one of: "
        f"{format_names([parser.table.header[expert_column], *(each.name for each in labels)])}. "
        "The first selects every row."
    )
    return [make_invalid_candidate(name, message, is_blocking=True), *labels]


def _has_label(label: str, cell: str) -> bool:
    if not cell:
        raise HotsliceError("the cell is empty. Label every row.")
    # Synonyms such as `kept` and `keep` are one label.
    predicates = (names.has_keep_keyword, names.has_drop_keyword)
    is_synonym = {label, cell.lower()} <= _DECISIONS and any(
        predicate(cell) and predicate(label) for predicate in predicates
    )
    return is_synonym or cell.lower() == label
