"""The `.metadata` file of a save: which bytes of which file hold each piece of the model."""

import itertools
import math
import operator
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from hotslice.errors import HotsliceError
from hotslice.sizes import format_size
from hotslice.storage.location import check_file_name
from hotslice.training.documents import convert_os_errors
from hotslice.training.pickles import unpickle

METADATA = ".metadata"
MAX_METADATA_BYTES = 2 * 10**9
MODEL_PREFIX = "model."

Count = Annotated[int, msgspec.Meta(ge=0)]
Shape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]


class Extent(msgspec.Struct):
    """The bytes of one item, which is a whole `torch.save` archive."""

    relative_path: str
    offset: Count
    length: Count
    transform_descriptors: Annotated[list[str], msgspec.Meta(max_length=8)] | None = None


class ChunkBounds(msgspec.Struct):
    """The part of a tensor that one rank wrote."""

    offsets: Shape
    sizes: Shape


@dataclass(frozen=True)
class SavedTensor:
    shape: tuple[int, ...]
    chunks: list[tuple[ChunkBounds, Extent]]

    def has_exact_coverage(self) -> bool:
        """Whether the chunks cover each element exactly once."""
        full = ChunkBounds((0,) * len(self.shape), self.shape)
        all_bounds = [bounds for bounds, _ in self.chunks]
        if any(
            not len(bounds.offsets) == len(bounds.sizes) == len(self.shape) for bounds in all_bounds
        ):
            return False
        if not math.prod(self.shape):
            return not all_bounds
        # Chunks tile the tensor exactly when their signed corners cancel its own.
        split_axes = [
            axis
            for axis, size in enumerate(self.shape)
            if any((bounds.offsets[axis], bounds.sizes[axis]) != (0, size) for bounds in all_bounds)
        ]
        corners: Counter[tuple[int, ...]] = Counter()
        for bounds, weight in [(full, -1), *((bounds, 1) for bounds in all_bounds)]:
            for is_upper in itertools.product((0, 1), repeat=len(split_axes)):
                ends = zip(split_axes, is_upper, strict=True)
                corner = tuple(
                    bounds.offsets[axis] + end * bounds.sizes[axis] for axis, end in ends
                )
                corners[corner] += weight * (-1) ** sum(is_upper)
        return not any(corners.values())


# Anything but a tensor, such as a module's extra state, is a single item.
SavedItem = SavedTensor | Extent


class _Metadata(msgspec.Struct):
    state_dict_metadata: dict[str, Any]
    storage_data: dict[Any, Any]


class _Index(msgspec.Struct, frozen=True):
    fqn: str
    offset: Shape | None = None


class _Tensor(msgspec.Struct):
    size: Shape
    chunks: list[ChunkBounds]


@convert_os_errors()
def read_saved_items(directory: Path) -> dict[str, SavedItem]:
    """The items under `model.`, by the rest of their keys. Checks the size of each file."""
    file = directory / METADATA
    if (size := file.stat().st_size) > MAX_METADATA_BYTES:
        raise HotsliceError(
            f"{file} is over the limit of {format_size(MAX_METADATA_BYTES)}. "
            "Save the model without its optimizer, or from fewer ranks."
        )
    try:
        metadata = _convert(unpickle(file.read_bytes()), _Metadata)
        # A pickle can share one list among many entries, and so name more than it holds.
        if sum(map(_count_chunks, metadata.state_dict_metadata.values())) > size:
            raise ValueError("it lists more chunks than it has bytes")
        extents = {
            key: _convert(extent, Extent)
            for index, extent in metadata.storage_data.items()
            if (key := _convert(index, _Index)).fqn.startswith(MODEL_PREFIX)
        }
        items = {
            key.removeprefix(MODEL_PREFIX): _parse_item(key, record, extents)
            for key, record in metadata.state_dict_metadata.items()
            if key.startswith(MODEL_PREFIX)
        }
    except (ValueError, msgspec.ValidationError) as error:
        raise HotsliceError(
            f"{file} is refused: {error}. Copy the checkpoint again, or save it with "
            "torch.distributed.checkpoint's default planner and writer."
        ) from None
    if not items:
        roots = sorted({key.partition(".")[0] for key in metadata.state_dict_metadata})
        raise HotsliceError(
            f"{directory} has no keys under {MODEL_PREFIX!r}, only under {roots[:8]}. "
            "Save the weights as {'model': state_dict}."
        )
    _check_files(directory, list(extents.values()))
    return items


def _convert(record: Any, kind: Any) -> Any:
    return msgspec.convert(record, kind, from_attributes=True)


def _count_chunks(record: Any) -> int:
    return operator.length_hint(getattr(record, "chunks", None))


def _parse_item(key: str, record: Any, extents: dict[_Index, Extent]) -> SavedItem:
    def find_extent(offset: tuple[int, ...] | None) -> Extent:
        if _Index(key, offset) not in extents:
            raise ValueError(f"it names no file for a part of {key!r}")
        return extents[_Index(key, offset)]

    if not hasattr(record, "chunks"):
        return find_extent(None)
    tensor = _convert(record, _Tensor)
    return SavedTensor(
        tensor.size,
        [(bounds, find_extent(bounds.offsets)) for bounds in tensor.chunks if all(bounds.sizes)],
    )


def _check_files(directory: Path, extents: list[Extent]) -> None:
    ends: Counter[str] = Counter()
    for extent in extents:
        if extent.transform_descriptors:
            raise HotsliceError(
                f"{directory} was written through the stream extensions "
                f"{extent.transform_descriptors}, which are not supported. Save it without."
            )
        ends[extent.relative_path] = max(ends[extent.relative_path], extent.offset + extent.length)
    for name, end in ends.items():
        file = directory / check_file_name(name)
        if not file.is_file():
            raise HotsliceError(f"{file} is missing. Copy the files that every rank wrote.")
        if (size := file.stat().st_size) < end:
            raise HotsliceError(
                f"{file} is truncated: it has {size} bytes, and the weights end at {end}. "
                "Copy it again, or wait for the save to finish."
            )
