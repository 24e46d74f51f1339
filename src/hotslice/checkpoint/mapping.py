"""Mapping the tensors of a safetensors file, and parsing those of a `Weight`."""

from collections.abc import Mapping
from io import FileIO
from pathlib import Path

import numpy as np

from hotslice.checkpoint.header import parse_header
from hotslice.checkpoint.weight import Weight
from hotslice.formats.packed import PackedMatrix, RawTensor
from hotslice.formats.parsing import parse_weight
from hotslice.formats.schemes import MalformedWeightError, QuantizationSpec
from hotslice.storage.mapping import map_range


def map_file(path: Path) -> dict[str, RawTensor]:
    """Every tensor of a safetensors file, in place. Raises ValueError if it is not whole."""
    with FileIO(path) as file:
        content = np.frombuffer(map_range(file, 0, file.seek(0, 2)), np.uint8)
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    data = content[start:]
    return {
        name: RawTensor(entry.dtype, entry.shape, data[slice(*entry.data_offsets)])
        for name, entry in parse_header(content[8:start].tobytes(), len(data)).items()
    }


def build_matrix(
    projection: Weight,
    tensors: Mapping[str, RawTensor],
    declared: QuantizationSpec,
    window: range | None = None,
) -> PackedMatrix:
    """The projection as [out, in], given its module's tensors by role.

    With `window`, only those rows of the module are valid.
    """
    module = parse_weight(tensors, declared, transposed=projection.transposed, window=window)
    rows = len(module.rows)
    if projection.row_layout != "all" and rows % 2:
        raise MalformedWeightError(f"gate and up are fused in an odd number of rows, {rows}")
    return module.slice_rows(projection.get_row_slice(rows))
