"""A model that is not written yet: its configs, and the stored bytes that make each tensor.

Truncating, replacing, dequantizing and pruning each turn one `ModelVariant` into another.
"""

from functools import cached_property
from typing import Any, NamedTuple, Self

import msgspec

from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.model_config import CONFIG_FILE, QUANT_CONFIG_FILE, ModelConfig
from hotslice.checkpoint.weight import TensorInfo
from hotslice.formats.schemes import QuantizationSpec

Configs = dict[str, dict[str, Any]]  # by file name


class Piece(NamedTuple):
    """The stored tensors of one weight. Without `spec`, it is one dense tensor, `weight`."""

    tensors: dict[str, TensorInfo]  # by role
    checkpoint: int = 0  # 0 for the source, and then the checkpoints of `export.replace`
    spec: QuantizationSpec | None = None
    is_transposed: bool = False  # the codes are stored [in, out]


class Arrangement(NamedTuple):
    """How each consecutive matrix of `shape` is reordered."""

    shape: tuple[int, int]
    interleaves: bool  # The rows of its two halves alternate.
    transposes: bool


class AxisSelection(NamedTuple):
    """The entries `indices` of an axis that has `length` entries in the source."""

    axis: int
    length: int
    indices: list[int]


class OutputTensor(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The concatenation of `pieces` in `dtype`, with `arrangement` and `selection` applied."""

    dtype: str
    shape: tuple[int, ...]
    length: int
    pieces: list[Piece]
    arrangement: Arrangement | None = None
    selection: AxisSelection | None = None

    @classmethod
    def from_stored(cls, tensor: TensorInfo, checkpoint: int = 0) -> Self:
        piece = Piece({"weight": tensor}, checkpoint)
        return cls(tensor.dtype, tensor.shape, tensor.length, [piece])

    def select_entries(self, axis: int, indices: list[int]) -> "OutputTensor":
        return msgspec.structs.replace(
            self,
            shape=(*self.shape[:axis], len(indices), *self.shape[axis + 1 :]),
            length=self.length // self.shape[axis] * len(indices),
            selection=AxisSelection(axis, self.shape[axis], indices),
        )

    @property
    def checkpoint(self) -> int:
        """That of the first piece. Only a stack of separately stored experts can have several."""
        return self.pieces[0].checkpoint

    @property
    def original(self) -> TensorInfo | None:
        """The stored tensor, if this is an exact copy of one."""
        if self.arrangement or self.selection or len(self.pieces) != 1 or self.pieces[0].spec:
            return None
        stored = self.pieces[0].tensors["weight"]
        return stored if (stored.dtype, stored.shape) == (self.dtype, self.shape) else None


class ModelVariant:
    """`source_layout` supplies the family, for a config that does not name it."""

    def __init__(
        self, tensors: dict[str, OutputTensor], configs: Configs, source_layout: Layout
    ) -> None:
        self.tensors, self.configs, self._source_layout = tensors, configs, source_layout

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        tensors = {name: OutputTensor.from_stored(t) for name, t in layout.tensors.items()}
        config, quant_config = layout.model_config.config, layout.model_config.hf_quant_config
        configs = {CONFIG_FILE: config, QUANT_CONFIG_FILE: quant_config}
        variant = cls(tensors, {name: c for name, c in configs.items() if c}, layout)
        variant.layout = layout
        return variant

    def derive(self, tensors: dict[str, OutputTensor], configs: Configs) -> "ModelVariant":
        return ModelVariant(tensors, {n: c for n, c in configs.items() if c}, self._source_layout)

    @cached_property
    def layout(self) -> Layout:
        """A tensor that is not an exact copy has no shard in it."""
        table = {
            name: tensor.original or TensorInfo(tensor.dtype, tensor.shape, "", 0, tensor.length)
            for name, tensor in self.tensors.items()
        }
        configs = (self.configs.get(name, {}) for name in (CONFIG_FILE, QUANT_CONFIG_FILE))
        model_config = ModelConfig(self._source_layout.model_config.location, *configs)
        return Layout(table, model_config, self._source_layout)
