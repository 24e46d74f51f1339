"""Which tensors of a checkpoint make which expert, inferred from their names and shapes."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from hotslice.checkpoint.expert_layers import (
    AmbiguousLayoutError,
    Layer,
    find_expert_layers,
    find_main_tower,
)
from hotslice.checkpoint.families import DEFAULT_FAMILY, FAMILIES, FUSED, STEMS, Family
from hotslice.checkpoint.header import ShardHeader
from hotslice.checkpoint.index import Headers, Index, count_tensors, get_weight_map
from hotslice.checkpoint.model_config import ModelConfig
from hotslice.checkpoint.naming import Block, parse_block, parse_member_tail, parse_tail
from hotslice.checkpoint.projections import build_projections
from hotslice.checkpoint.weight import Expert, TensorInfo
from hotslice.errors import HotsliceError

MAX_STACKED_EXPERTS = 1 << 21
_FUSED_BIAS = f".{FUSED}_bias"


def build_tensor_table(index: Index, headers: Headers) -> dict[str, TensorInfo]:
    table: dict[str, TensorInfo] = {}
    for shard, header in headers.items():
        table.update(_iter_tensors(shard, header))
    if len(table) < count_tensors(headers):
        weight_map = get_weight_map(index, headers)
        for shard, header in headers.items():
            table.update(t for t in _iter_tensors(shard, header) if weight_map[t[0]] == shard)
    return table


def _iter_tensors(shard: str, header: ShardHeader) -> Iterator[tuple[str, TensorInfo]]:
    data_start = 8 + header.header_len
    for name, entry in header.header.items():
        begin, end = entry.data_offsets
        yield name, TensorInfo(entry.dtype, entry.shape, shard, data_start + begin, end - begin)


class Layout:
    """The routed experts of a checkpoint or a live model.

    A dense model has no `layers`. Neither has an ambiguous one: all its tensors are in `others`,
    and `unreadable_reason` gives the cause. `like` is another copy of the same model, which
    supplies the family and the layer count if this copy's config does not.
    """

    def __init__(
        self,
        tensors: Mapping[str, TensorInfo],
        model_config: ModelConfig,
        like: "Layout | None" = None,
    ) -> None:
        self.tensors = tensors
        self.model_config = model_config
        self._like = like
        self._sizes: dict[int, dict[int, int]] = {}
        self._ambiguity: str | None = None
        try:
            self._assign_layers(*find_expert_layers(tensors, model_config))
            self._check_first_experts()
        except AmbiguousLayoutError as error:
            self._ambiguity = str(error)
            self._assign_layers([], list(tensors))
        if sum(layer.stacked_count for layer in self.layers.values()) > MAX_STACKED_EXPERTS:
            raise HotsliceError(
                f"{model_config.location} claims more experts than the limit, "
                f"{MAX_STACKED_EXPERTS:,}. Use another checkpoint."
            )

    @property
    def unreadable_reason(self) -> str | None:
        """Why a model that has or declares routed experts has no `layers`; else None."""
        count = self.model_config.expert_count or 0
        if self.layers or self._ambiguity or count < 2:  # Dense Jamba declares one expert.
            return self._ambiguity
        if self.family.unreadable_reason:
            return self.family.unreadable_reason
        reason = f"its config declares {count} in a layer, but no tensor has a supported layout"
        example = next(
            (name for name in self.non_expert_names if "expert" in name or "moe" in name), None
        )
        return f"{reason} (for example, {example!r})" if example else reason

    def require_experts(self) -> None:
        if self.unreadable_reason:
            raise self._build_unreadable_error(self.unreadable_reason)
        if not self.layers:
            raise HotsliceError(
                f"{self.model_config.location} has no routed experts. Use a mixture-of-experts "
                "model."
            )

    def get_expert(self, layer: int, expert: int) -> Expert:
        """Raises KeyError if the checkpoint has no such expert."""
        if not self.layers and self.unreadable_reason:
            raise self._build_unreadable_error(self.unreadable_reason)
        try:
            return self._build_expert(layer, expert)
        except AmbiguousLayoutError as error:
            raise self._build_unreadable_error(str(error)) from None

    def get_expert_sizes(self, layer: int) -> dict[int, int]:
        """The size in bytes of each expert of a layer."""
        if layer not in self._sizes:
            self._sizes[layer] = self.layers[layer].measure_experts(self.tensors)
        return self._sizes[layer]

    def list_non_projection_tensors(self) -> list[str]:
        """The tensors that are stored among experts but in no projection, such as their norms."""
        names, known = [], {*STEMS, *self.family.stems}
        for layer in self.layers.values():
            stems = {parse_tail(tail)[0] for tail in layer.tails}
            if stems & known and stems - known:
                names += [n for n in layer.tensor_names if parse_member_tail(n)[0] not in known]
        return names

    def find_layer(self, name: str) -> int | None:
        """The decoder or MTP layer that contains a tensor or module; None outside those layers."""
        block = parse_block(name)
        if block and block.is_mtp:
            return self._mtp_offset + block.number
        return block.number if block and block.tower == self.tower else None

    def is_mtp(self, name: str) -> bool:
        """Whether a tensor or module belongs to a multi-token prediction layer."""
        layer = self.find_layer(name)
        if layer is not None and layer >= self.layer_count:
            return True
        return any(module.startswith("mtp") for module in name.split("."))

    def _assign_layers(self, layers: list[Layer], others: list[str]) -> None:
        self.non_expert_names = others  # the tensors of no routed expert
        self.tower = find_main_tower(layers, others)
        self.family: Family = self._identify_family(layers)
        main_blocks = [layer.block for layer in layers if layer.block.tower == self.tower]
        self.layer_count: int = (
            self.model_config.get_int("num_hidden_layers")
            or (self._like.layer_count if self._like else None)
            or self._count_layers([*main_blocks, *map(parse_block, others)])
        )
        # MTP layers with a prefix of their own are numbered on from the model's last layer.
        self._mtp_offset = max([self.layer_count, *(block.number + 1 for block in main_blocks)])
        numbered: dict[int, Layer] = {}
        for layer in layers:
            number = self.find_layer(layer.block.name)
            if number is None:
                self.non_expert_names += layer.tensor_names
            elif numbered.setdefault(number, layer) is not layer:
                raise AmbiguousLayoutError(
                    f"both {numbered[number].block.name!r} and {layer.block.name!r} hold experts "
                    f"of layer {number}"
                )
        self.layers = dict(sorted(numbered.items()))
        self.mtp_layers = frozenset(layer for layer in self.layers if layer >= self.layer_count)

    def _count_layers(self, blocks: list[Block | None]) -> int:
        return 1 + max((b.number for b in blocks if b and b.tower == self.tower), default=-1)

    def _identify_family(self, layers: list[Layer]) -> Family:
        names = [
            n
            for layer in layers
            for n in layer.stacks or next(iter(layer.names_by_expert.values()))
        ]
        marked = (f for f in FAMILIES.values() if f.marker and any(f.marker in n for n in names))
        inherited = self._like.family if self._like else DEFAULT_FAMILY
        family = self.model_config.family or next(marked, inherited)
        if family is DEFAULT_FAMILY and (biases := [n for n in names if _FUSED_BIAS in n]):
            raise AmbiguousLayoutError(
                f"gate and up are interleaved in {biases[0]!r} in gpt-oss but concatenated in "
                "other families, and the config's model_type names none of them"
            )
        return family

    def _check_first_experts(self) -> None:
        """Find conflicting names now, before any weight is fetched."""
        for number, layer in self.layers.items():
            self._build_expert(number, min(layer.names_by_expert, default=0))

    def _build_expert(self, layer: int, expert: int) -> Expert:
        names = self.layers[layer]
        tensors = {name: self.tensors[name] for name in names.names_by_expert.get(expert, ())}
        for name in names.stacks if 0 <= expert < names.stacked_count else ():
            if f"{name}.{expert}" in tensors:
                raise AmbiguousLayoutError(
                    f"it holds '{name}.{expert}' both by itself and within a stack"
                )
            tensors[f"{name}.{expert}"] = names.slice_stack(self.tensors[name], expert)
        if not tensors:
            raise KeyError(expert)
        projections = build_projections(layer, expert, tensors, self.family, self._input_size)
        return Expert(layer, expert, tensors, projections)

    @cached_property
    def _input_size(self) -> int | None:
        return self.model_config.expert_input_size

    def _build_unreadable_error(self, reason: str) -> HotsliceError:
        return HotsliceError(
            f"Cannot identify the routed experts of {self.model_config.location}: {reason}. "
            "Use a checkpoint in one of the layouts that docs/formats.md lists."
        )
