"""Indexing the entries that the range index lacks: those of version 0.1, or all if it was lost."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from hotslice.checkpoint.header import MAX_HEADER, HeaderEntry, parse_header
from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.checkpoint.store_lookup import StoreLookup, compute_file_id
from hotslice.checkpoint.weight import TensorInfo
from hotslice.files import write_bytes
from hotslice.storage.store import Store


def index_existing_entries(store: Store, metadata: CheckpointMetadata) -> None:
    """Index the entries that hold this checkpoint's tensors. Only the first call reads them.

    An entry's header names its tensors, and its key confirms which version they belong to.
    """
    location, files = metadata.location, metadata.files
    marker = store.range_directory / f"{compute_file_id(location, *files.values())}.scanned"
    if marker.exists() or not store.root.exists():
        return
    lookup = StoreLookup(store, location)
    for key in store.iter_keys():
        # It may be evicted, another checkpoint's, or a raw byte range.
        with suppress(OSError, KeyError, ValueError):
            header = _read_entry_header(store.get_path(key))
            for tensors in _iter_candidates(header, metadata.tensors):
                if (entry := StoreEntry(location, files, tensors)).key == key:
                    lookup.index_entry(entry)
    with suppress(OSError):
        write_bytes(marker, b"")


def _read_entry_header(path: Path) -> dict[str, HeaderEntry]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size, MAX_HEADER):
            raise ValueError(f"{path} is not a safetensors file")
        return parse_header(file.read(length), size - 8 - length)


def _iter_candidates(
    header: Mapping[str, HeaderEntry], table: Mapping[str, TensorInfo]
) -> Iterator[dict[str, TensorInfo]]:
    """The sets of tensors that `header` may describe. `Checkpoint` stores halves of fused ones."""
    tensors = {name: _find_tensor(name, table) for name in header}
    yield tensors
    if len(tensors) == 1:
        ((name, tensor),) = tensors.items()
        if tensor.shape and (row_count := tensor.shape[0]):
            yield {name: tensor.slice_rows(0, row_count // 2)}
            yield {name: tensor.slice_rows(row_count // 2, row_count)}


def _find_tensor(name: str, table: Mapping[str, TensorInfo]) -> TensorInfo:
    """A tensor of the checkpoint, or the slice `<stack>.<index>` of one."""
    if name in table:
        return table[name]
    stack_name, _, index = name.rpartition(".")
    stack = table[stack_name]
    if not stack.shape or not stack.shape[0]:
        raise KeyError(name)
    return stack.get_item(int(index))
