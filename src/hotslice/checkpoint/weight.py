"""Tensors, the weights that they store, and routed experts."""

from typing import Literal, NamedTuple

import msgspec


class TensorInfo(msgspec.Struct, frozen=True, array_like=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    shard: str
    start: int  # from the start of the file
    length: int

    def slice_rows(self, start: int, stop: int) -> "TensorInfo":
        """A range of the first axis."""
        size = self.length // self.shape[0]
        shape = (stop - start, *self.shape[1:])
        return TensorInfo(self.dtype, shape, self.shard, self.start + start * size, shape[0] * size)

    def get_item(self, index: int) -> "TensorInfo":
        return msgspec.structs.replace(self.slice_rows(index, index + 1), shape=self.shape[1:])


FusedRowLayout = Literal["all", "first", "second", "even", "odd"]


class ProjectionKey(NamedTuple):
    layer: int
    expert: int
    projection: str


class Weight(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One parameter of any rank, with the tensors that store it."""

    name: str  # `layers.3.experts.17.up_proj` for a routed expert's; else as the model names it
    module: str  # as a quantization config names it
    tensors: dict[str, TensorInfo]  # by role, such as `weight_scale`
    tensor_names: dict[str, str]  # by role
    key: ProjectionKey | None = None  # None unless it belongs to a routed expert
    row_layout: FusedRowLayout = "all"  # its rows of the module, where gate and up are fused
    transposed: bool = False  # stored [in, out]

    @property
    def size(self) -> int:
        return sum(tensor.length for tensor in self.tensors.values())

    def get_upright_tensors(self) -> dict[str, TensorInfo]:
        """The tensors by role, with the shapes that they would have if stored [out, in]."""
        return {
            role: msgspec.structs.replace(tensor, shape=tensor.shape[::-1])
            if self.transposed and len(tensor.shape) == 2
            else tensor
            for role, tensor in self.tensors.items()
        }

    def get_row_slice(self, module_rows: int) -> slice:
        half = module_rows // 2
        return {
            "all": slice(None),
            "first": slice(half),
            "second": slice(half, None),
            "even": slice(0, None, 2),
            "odd": slice(1, None, 2),
        }[self.row_layout]


class Expert(msgspec.Struct, frozen=True, gc=False):
    layer: int
    id: int
    tensors: dict[str, TensorInfo]  # a slice of a stack is named `<stack>.<id>`
    projections: dict[str, Weight]

    @property
    def size(self) -> int:
        return sum(tensor.length for tensor in self.tensors.values())
