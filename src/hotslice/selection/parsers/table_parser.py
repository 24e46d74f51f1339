"""Parse columns of a table into ids, a ranking or scores."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from hotslice.errors import HotsliceError
from hotslice.selection.assignment import Ids, LayerExperts, ParsedAssignment, Ranking, Scores
from hotslice.selection.inventory import Inventory
from hotslice.selection.parsers import names
from hotslice.selection.parsers.names import split_words
from hotslice.selection.parsers.rows import parse_layers
from hotslice.selection.parsers.shapes import make_scores
from hotslice.selection.parsers.table import Table, make_number_parser, parse_routed_ids, split_ids
from hotslice.selection.parsers.traces import count_routes

Pair = tuple[int, int]


@dataclass(frozen=True)
class TableParser:
    """The parsers for one table.

    Attributes:
        has_events: The table has a token or step column, so rows for one expert are summed.
    """

    table: Table
    inventory: Inventory
    layer_column: int
    has_events: bool

    def parse_ids(self, column: int) -> ParsedAssignment:
        """Parse a column with one id in each row, or with a layer's list of ids."""
        name, width = self.table.header[column], len(self.table.header)
        keywords = split_words(name)
        if ("expert" not in keywords or keywords & {"ids", "list"}) and any(
            len(row) > width or not names.is_expert(row[column]) for row in self.table.rows
        ):
            if column < width - 1:
                self.table.require_no_extra_cells()
            lists = [split_ids(" ".join([row[column], *row[width:]])) for row in self.table.rows]
            return self._parse_lists(lists, name)
        pairs = self._parse_pairs(column)
        # Without a token column, one duplicate is an error, and duplicates in every layer a trace.
        duplicates = [pair for pair, count in Counter(pairs).items() if count > 1]
        if (
            not self.has_events
            and len(duplicates) > 1
            and len(dict(duplicates)) == len(dict(pairs))
        ):
            return count_routes(pairs)
        self._require_unique(pairs)
        if not keywords & {"expert", "id", "ids"} and len(pairs) == len(dict(pairs)):
            raise HotsliceError(
                "it has one number for each layer, which looks like a count. "
                "If these are ids, name the column `expert`."
            )
        return Ids(_group_by_layer(pairs), is_unordered=self.has_events)

    def parse_flags(self, expert_column: int, column: int, parser: Callable[[str], bool]) -> Ids:
        pairs = self._require_unique(self._parse_pairs(expert_column))
        flags = zip(pairs, self.table.parse_column(column, parser), strict=True)
        return Ids(_group_by_layer(pair for pair, flag in flags if flag), is_unordered=True)

    def parse_scores(self, expert_column: int, column: int) -> ParsedAssignment:
        name = self.table.header[column]
        keywords = split_words(name)
        pairs = self._require_unique(self._parse_pairs(expert_column))
        parser = make_number_parser(
            self.table.get_column(column),
            may_be_count=names.is_count_name(name),
            has_locale=bool(self.table.line_numbers),
        )
        values = self.table.parse_column(column, parser)
        scores: dict[int, dict[int, float]] = defaultdict(dict)
        for (layer, expert), value in zip(pairs, values, strict=True):
            scores[layer][expert] = scores[layer].get(expert, 0.0) + value
        if keywords & names.RANK and not keywords & names.SCORE:
            return Ranking({n: sorted(sorted(s), key=s.__getitem__) for n, s in scores.items()})
        return make_scores(dict(scores), name, self.inventory)

    def parse_numbered_columns(self, columns: list[int]) -> ParsedAssignment:
        """Parse one row for each layer, or one for each layer and token or step."""
        self.table.require_no_extra_cells()
        layers = self.table.get_column(self.layer_column)
        is_repeated = min(Counter(layers).values()) > 1
        if len(columns) < self.inventory.expert_count and (self.has_events or is_repeated):
            return self.parse_trace(columns)
        parser = make_number_parser(
            (row[column] for row in self.table.rows for column in columns),
            may_be_count=True,
            has_locale=bool(self.table.line_numbers),
        )
        values = [self.table.parse_column(n, lambda cell: cell and parser(cell)) for n in columns]
        lists = [list(row) for row in zip(*values, strict=True)]
        for row in lists:
            while row and row[-1] == "":
                row.pop()
        return self._parse_lists(lists, "experts")

    def parse_trace(self, columns: list[int]) -> Scores:
        """Count the occurrences of each id in `columns`."""
        self.table.require_no_extra_cells()
        layers = self._parse_layer_column()
        return count_routes(
            self._validate_pair(row, layers[row], expert)
            for column in columns
            for row, ids in enumerate(self.table.parse_column(column, parse_routed_ids))
            for expert in ids
        )

    def _parse_layer_column(self) -> list[int]:
        return self.table.parse_column(
            self.layer_column, lambda label: names.parse_layer(label, self.inventory)
        )

    def _parse_lists(self, lists: list[list[Any]], name: str) -> ParsedAssignment:
        labeled = list(zip(map(str, self._parse_layer_column()), lists, strict=True))
        return parse_layers(labeled, name, self.inventory, has_events=self.has_events)

    def _parse_pairs(self, expert_column: int) -> list[Pair]:
        self.table.require_no_extra_cells()
        layers = self._parse_layer_column()
        experts = self.table.parse_column(expert_column, names.parse_expert)
        return [self._validate_pair(row, layers[row], expert) for row, expert in enumerate(experts)]

    def _validate_pair(self, row: int, layer: int, expert: int) -> Pair:
        try:
            self.inventory.require_experts(layer, [expert])
        except HotsliceError as error:
            raise self.table.make_error(row, str(error)) from None
        return layer, expert

    def _require_unique(self, pairs: list[Pair]) -> list[Pair]:
        seen = set()
        for row, (layer, expert) in enumerate(pairs):
            if (layer, expert) in seen and not self.has_events:
                raise self.table.make_error(
                    row,
                    f"expert {expert} of layer {layer} is given twice. Merge the rows, "
                    "or add a `token` or `step` column to have them summed.",
                )
            seen.add((layer, expert))
        return pairs


def _group_by_layer(pairs: Iterable[Pair]) -> LayerExperts:
    layers = defaultdict(list)
    for layer, expert in dict.fromkeys(pairs):
        layers[layer].append(expert)
    return dict(layers)
