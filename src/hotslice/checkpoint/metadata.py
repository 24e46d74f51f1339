"""A checkpoint's configs, files and tensors, read without fetching a weight."""

from pathlib import Path

from hotslice.checkpoint.index import Headers, Index, read_headers, read_index
from hotslice.checkpoint.layout import Layout, build_tensor_table
from hotslice.storage.location import Location
from hotslice.storage.opening import open_source


class CheckpointMetadata:
    """`like` is another copy of the same model, as for `Layout`."""

    def __init__(
        self, index: Index, headers: Headers, like: "CheckpointMetadata | None" = None
    ) -> None:
        self.model_config = index.get_model_config()
        self.location = index.location
        self.listing = index.listing
        self.files = {shard: header.get_file(shard) for shard, header in headers.items()}
        self.data_starts = {shard: 8 + header.header_len for shard, header in headers.items()}
        self.tensors = build_tensor_table(index, headers)
        self.layout: Layout = Layout(self.tensors, self.model_config, like.layout if like else None)

    def require_experts(self) -> None:
        self.layout.require_experts()


def read_index_and_headers(
    location: Location, connections: int = 32, store_root: Path | None = None
) -> tuple[Index, Headers]:
    """The arguments of `CheckpointMetadata`."""
    with open_source(location, connections) as source:
        index = read_index(source)
        return index, read_headers(source, index, connections, store_root)
