"""Load Parquet, NumPy and torch files as lists and mappings. Each library is imported on use."""

import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotslice.errors import HotsliceError
from hotslice.selection.parsers import documents
from hotslice.selection.parsers.documents import MIB, convert_to_tree, require_size

if TYPE_CHECKING:
    import torch

MAX_ARRAY_BYTES = 64 * MIB
MAX_DUMP_BYTES = 2048 * MIB
MAX_PICKLE_BYTES = 2 * MIB


@contextmanager
def _translate_errors(message: str) -> Iterator[None]:
    """Libraries raise exceptions of many types for a corrupt file."""
    try:
        yield
    except (HotsliceError, PermissionError):
        raise
    except Exception as error:
        raise HotsliceError(message) from error


def load_parquet(path: Path) -> Any:
    import pandas as pd
    from pyarrow import parquet

    with _translate_errors("it is not a complete Parquet file. Copy or save it again."):
        metadata = parquet.read_metadata(path)
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        require_size(sum(group.total_byte_size for group in groups), MAX_ARRAY_BYTES)
        documents.require_value_count(
            sum(group.column(n).num_values for group in groups for n in range(group.num_columns))
        )
        frame = pd.read_parquet(path)
        if index_names := [name for name in frame.index.names if name and name not in frame]:
            frame = frame.reset_index(index_names)
        return convert_to_tree(frame.to_dict("records"))


def load_numpy(path: Path) -> Any:
    import numpy as np

    require_size(path.stat().st_size, MAX_ARRAY_BYTES)
    with _translate_errors(
        "it is corrupt, or contains pickled objects, which could run code when loaded. "
        "Save arrays of numbers with numpy.save or numpy.savez."
    ):
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return convert_to_tree(content)
        with content:
            require_size(sum(each.file_size for each in content.zip.infolist()), MAX_ARRAY_BYTES)
            return convert_to_tree(content["arr_0"] if list(content) == ["arr_0"] else {**content})


def load_torch(path: Path) -> Any:
    import torch

    require_size(path.stat().st_size, MAX_DUMP_BYTES)
    with _translate_errors(
        "it is not a complete file from torch.save (1.6 or later). Copy or save it again."
    ):
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        # Only uncompressed tensors are memory-mapped; the other members are loaded.
        loaded = [m for m in members if m.compress_type or "/data/" not in m.filename]
        require_size(sum(member.file_size for member in loaded), MAX_PICKLE_BYTES)
        try:
            dump = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            raise HotsliceError(
                "it is corrupt, or contains objects that could run code when loaded. "
                "Save only tensors, numbers, lists and plain dicts."
            ) from error
    if isinstance(dump, dict) and "last_physical_to_logical_map" in dump:
        raise HotsliceError(
            "it looks like an SGLang per_pass or per_token dump, whose ids are physical slots. "
            "Record again with --expert-distribution-recorder-mode stat."
        )
    with _translate_errors("a tensor is not an ordinary array of numbers. Save dense tensors."):
        if isinstance(dump, dict) and isinstance(dump.get("logical_count"), torch.Tensor):
            dump = {"logical_count": _sum_steps(dump["logical_count"])}
        # REAP's [experts, experts] statistics under each layer are large, and are not scores.
        return convert_to_tree(dump, skip_matrices=True)


def _sum_steps(counts: "torch.Tensor") -> "torch.Tensor":
    """Reduce SGLang's [steps, layers, experts] to [layers, experts]."""
    import torch

    if counts.ndim != 3:
        return counts
    documents.require_value_count(counts.shape[1] * counts.shape[2])
    require_size(counts.nbytes, MAX_DUMP_BYTES)
    total = torch.zeros(counts.shape[1:], dtype=torch.float64)
    if counts.numel():
        # Sum in chunks, because a sum to a wider dtype first copies its whole input.
        for steps in counts.split(documents.MAX_VALUES // total.numel()):
            total += steps.sum(0, dtype=torch.float64)
    return total
