import json

import pytest

from hotslice.selection.inventory import Inventory
from hotslice.selection.selector import select_experts


@pytest.fixture
def inventory():
    """A dense layer, then MoE layers 1 and 2 and an MTP layer, with 8 experts of 100 bytes."""
    sizes = dict.fromkeys(range(8), 100)
    return Inventory(dict.fromkeys([1, 2, 3], sizes), frozenset({3}), layer_count=3)


@pytest.fixture
def select_from_file(tmp_path, inventory):
    """Select from a file with this content: text or bytes verbatim, anything else as JSON."""

    def select_from_file(content, name="a.json", inventory=inventory, **options):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return select_experts(str(path), inventory, **options)

    return select_from_file
