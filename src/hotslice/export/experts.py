"""Pruning a variant: the kept experts under their new ids, and routers with their entries alone."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from hotslice.checkpoint.expert_layers import Layer
from hotslice.checkpoint.naming import parse_member
from hotslice.export.configs import build_pruned_configs
from hotslice.export.pruning_layout import KeptExperts, PruningLayout
from hotslice.export.renumbering import renumber_expert
from hotslice.export.variant import ModelVariant, OutputTensor, Piece


def prune_variant(
    variant: ModelVariant, pruning_layout: PruningLayout, kept: KeptExperts
) -> ModelVariant:
    """`pruning_layout` describes `variant`, and `require_prunable` has accepted `kept`."""
    tensors = {name: variant.tensors[name] for name in pruning_layout.get_unchanged_tensors(kept)}
    for number, ids in kept.items():
        for name, axis in pruning_layout.get_router_axes(number).items():
            indices = pruning_layout.get_router_indices(name, ids)
            tensors[name] = variant.tensors[name].select_entries(axis, indices)
        tensors.update(_iter_expert_tensors(variant, variant.layout.layers[number], ids))
    return variant.derive(tensors, build_pruned_configs(pruning_layout, kept))


def _iter_expert_tensors(
    variant: ModelVariant, layer: Layer, ids: Sequence[int]
) -> Iterator[tuple[str, OutputTensor]]:
    for new_id, old_id in enumerate(ids):
        for name in layer.names_by_expert.get(old_id, ()):
            member = parse_member(name)
            if member and member.is_slice:
                yield f"{name.rpartition('.')[0]}.{new_id}", variant.tensors[name]
            else:
                yield renumber_expert(name, old_id, new_id), variant.tensors[name]
    for name in layer.stacks:
        tensor, stack = variant.tensors[name], variant.layout.tensors[name]
        if not layer.is_common(stack):
            if (piece := tensor.pieces[0]).spec:  # It has a piece for each expert.
                pieces = [tensor.pieces[id_] for id_ in ids]
            else:
                slices = (layer.slice_stack(piece.tensors["weight"], id_) for id_ in ids)
                pieces = [Piece({"weight": stored}, piece.checkpoint) for stored in slices]
            shape = layer.get_stack_shape(stack, len(ids))
            length = tensor.length // layer.stacked_count * len(ids)
            tensor = replace(tensor, shape=shape, length=length, pieces=pieces)
        yield name, tensor
