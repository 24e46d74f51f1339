"""Finding the blocks of routed experts among a checkpoint's tensors."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from hotslice.checkpoint.families import DOWN, OTHER_TOWER, STEMS
from hotslice.checkpoint.model_config import ModelConfig
from hotslice.checkpoint.naming import (
    Block,
    parse_block,
    parse_expert_block,
    parse_member_tail,
    parse_suffix,
    split_expert_name,
)
from hotslice.checkpoint.weight import TensorInfo


class AmbiguousLayoutError(Exception):
    """The tensors do not determine the routed experts. The message gives the cause."""


@dataclass
class Layer:
    """The names of one layer's expert tensors."""

    block: Block
    names_by_expert: dict[int, list[str]] = field(
        default_factory=lambda: defaultdict(list)
    )  # by expert id
    stacks: list[str] = field(default_factory=list)
    tails: set[str] = field(default_factory=set)  # the distinct ends of those names
    stacked_count: int = 0
    is_flattened: bool = False  # stacks are [experts * rows, columns]

    @property
    def ids(self) -> list[int]:
        return sorted({*self.names_by_expert, *range(self.stacked_count)})

    @property
    def tensor_names(self) -> list[str]:
        return [*self.stacks, *(name for names in self.names_by_expert.values() for name in names)]

    def measure_experts(self, tensors: Mapping[str, TensorInfo]) -> dict[int, int]:
        slice_size = sum(self.slice_stack(tensors[name], 0).length for name in self.stacks)
        return {
            expert: sum([tensors[name].length for name in self.names_by_expert.get(expert, ())])
            + (slice_size if expert < self.stacked_count else 0)
            for expert in self.ids
        }

    def is_common(self, stack: TensorInfo) -> bool:
        """Whether a tensor among the stacks has no expert axis, as one scale for all experts."""
        if self.is_flattened:
            return math.prod(stack.shape) == 1
        return stack.shape[:1] != (self.stacked_count,)

    def slice_stack(self, stack: TensorInfo, expert: int) -> TensorInfo:
        if self.is_common(stack):
            return stack
        if not self.is_flattened or stack.shape == (self.stacked_count,):
            return stack.get_item(expert)
        row_count = stack.shape[0] // self.stacked_count
        return stack.slice_rows(expert * row_count, (expert + 1) * row_count)

    def get_stack_shape(self, stack: TensorInfo, expert_count: int) -> tuple[int, ...]:
        """The shape that `stack` would have with `expert_count` experts."""
        return (stack.shape[0] // self.stacked_count * expert_count, *stack.shape[1:])


def find_expert_layers(
    tensors: Mapping[str, TensorInfo], model_config: ModelConfig
) -> tuple[list[Layer], list[str]]:
    """The expert blocks of the language model and its MTP layers, and all other tensors' names."""
    layers: dict[str, Layer | None] = {}
    others = []
    for name in tensors:
        head, suffix = split_expert_name(name)
        if head not in layers:
            layers[head] = Layer(block) if (block := parse_expert_block(head)) else None
        if (layer := layers[head]) is None:
            others.append(name)
            continue
        expert, tail, _ = parse_suffix(suffix)
        layer.tails.add(tail)
        (layer.stacks if expert is None else layer.names_by_expert[expert]).append(name)

    candidates, found = list(filter(None, layers.values())), []
    excluded = {layer.block.name for layer in candidates if is_other_tower(layer.block.name)}
    if model_config.expert_count and len(excluded) == len(candidates):
        excluded.clear()  # The language model has experts, so its prefix only resembles a tower's.
    for layer in candidates:
        if layer.block.name in excluded:
            others += layer.tensor_names
            continue
        _count_stacked_experts(layer, tensors, model_config)
        if not layer.stacked_count:
            others += layer.stacks
            layer.stacks = []
        if layer.names_by_expert or layer.stacks:
            found.append(layer)
    return found, others


def is_other_tower(name: str) -> bool:
    """Whether a module belongs to a vision, audio or speech model beside the language model."""
    return bool(OTHER_TOWER.search(name.rpartition("language")[2]))


def find_main_tower(layers: list[Layer], others: list[str]) -> str:
    """The prefix of the language model's decoder layers, such as `model.layers.`."""
    if towers := {layer.block.tower for layer in layers if not layer.block.is_mtp}:
        candidates = sorted({tower for tower in towers if "language" in tower} or towers)
        if len(candidates) > 1:
            raise AmbiguousLayoutError(
                f"both {candidates[0]!r} and {candidates[1]!r} have experts, so a layer index "
                "does not identify one set of them"
            )
        return candidates[0]
    counts = Counter(
        block.tower for block in map(parse_block, others) if block and not block.is_mtp
    )
    return max(counts, key=lambda tower: (not is_other_tower(tower), counts[tower]), default="")


def _count_stacked_experts(
    layer: Layer, tensors: Mapping[str, TensorInfo], model_config: ModelConfig
) -> None:
    stacks = {name: tensors[name] for name in layer.stacks}
    # Outside `experts`, a dense MLP has the same names, and its block scales can have four axes.
    counts = (
        stack.shape[0]
        for name, stack in stacks.items()
        if len(stack.shape) > 2 and stack.length and (".experts." in name or "scale" not in name)
    )
    layer.stacked_count = max(counts, default=0)
    if not layer.stacked_count and not layer.names_by_expert:
        _detect_flattened_stacks(layer, stacks, model_config)
    for name, stack in stacks.items() if layer.stacked_count else ():
        if not layer.is_common(stack) and stack.length % stack.shape[0]:
            raise AmbiguousLayoutError(f"the experts stacked in {name!r} end within a byte")


def _detect_flattened_stacks(
    layer: Layer, stacks: dict[str, TensorInfo], model_config: ModelConfig
) -> None:
    """Only the config can tell how many experts a matrix of [experts * rows, columns] holds."""
    count = model_config.expert_count or 0
    tails = {name: parse_member_tail(name) for name in stacks}
    if count < 2 or not any(".experts." in name and tails[name][0] in STEMS for name in stacks):
        return
    layer.stacked_count, layer.is_flattened = count, True
    input_size = model_config.expert_input_size
    for name, stack in stacks.items():
        stem, role = tails[name]
        if layer.is_common(stack) or stack.shape == (count,):
            continue
        has_rows = len(stack.shape) == 2 or role == "bias"
        is_divisible = has_rows and stack.length > 0 and stack.shape[0] % count == 0
        if is_divisible and input_size and STEMS.get(stem) == DOWN and role == "weight":
            is_divisible = input_size in layer.slice_stack(stack, 0).shape
        if not is_divisible:
            raise AmbiguousLayoutError(
                f"{name!r}, with shape {list(stack.shape)}, does not divide by rows into the "
                f"{count} experts that the config declares"
            )
