"""Lists of layer ids that label a document's rows, such as `"routed_layers": [3, 4]`."""

from dataclasses import dataclass
from typing import Any

from hotslice.errors import HotsliceError
from hotslice.formatting import format_ranges
from hotslice.selection.assignment import ParsedAssignment
from hotslice.selection.inventory import Inventory
from hotslice.selection.parsers import names

_METADATA_KEYS = ("meta", "metadata", "config", "info", "model")


@dataclass(frozen=True)
class LayerList:
    key: str
    labels: list[str]

    def validate_layers(self, parsed: ParsedAssignment, inventory: Inventory) -> ParsedAssignment:
        """Return `parsed`, or raise if it has experts in a layer that this list omits."""
        expected = {names.parse_layer(label, inventory) for label in self.labels}
        actual = {layer for layer, experts in parsed.layers.items() if experts}
        if not actual <= expected:
            raise HotsliceError(
                f"it covers layers {format_ranges(actual)}, but `{self.key}` lists layers "
                f"{format_ranges(expected)}. Make them agree, or remove `{self.key}`."
            )
        return parsed


def find_layer_list(mapping: dict[str, Any]) -> LayerList | None:
    """Return the list of layer ids in `mapping` or in its metadata, if there is one."""
    sections = [mapping, *(mapping.get(key) for key in _METADATA_KEYS)]
    layer_lists = [
        LayerList(key, list(map(str, value)))
        for section in sections
        if isinstance(section, dict)
        for key, value in section.items()
        if isinstance(value, list) and names.is_layer_list_name(key)
        if any(isinstance(item, int | float | str) and names.is_layer(str(item)) for item in value)
    ]
    # Of `layers` and `moe_layers`, the shorter list is the more specific.
    return min(layer_lists, key=lambda each: len(each.labels), default=None)
