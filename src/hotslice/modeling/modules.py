"""The modules of a checkpoint, each with its stored format and the declared one."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import msgspec

from hotslice.checkpoint.expert_layers import Layer
from hotslice.checkpoint.grouping import group_weights
from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.module_kinds import find_declaration_kind
from hotslice.checkpoint.weight import Weight
from hotslice.formats.agreement import UNKNOWN, FormatComparison, compare_formats, describe_spec
from hotslice.formats.quantization_config import (
    DENSE,
    ModuleKind,
    QuantizationConfig,
    get_inline_settings,
)
from hotslice.formats.schemes import QuantizationSpec, Shape

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class _RoleMetadata(NamedTuple):
    role: str
    dtype: str
    shape: Shape


Signature = tuple[_RoleMetadata, ...]


class Module(msgspec.Struct, frozen=True, gc=False):
    """A weight as a loader sees it: a stack of experts is one module, as is a fused gate and up."""

    name: str
    tensors: dict[str, str]  # role -> tensor name
    size: int
    comparison: FormatComparison
    kind: ModuleKind | None  # None for a norm, a convolution or a bare parameter
    experts: range | None = None  # the routed experts that it belongs to
    is_stack: bool = False


def list_modules(layout: Layout) -> list[Module]:
    """Each tensor is in exactly one module."""
    builder = _ModuleBuilder(layout)
    modules = [builder.build_unrouted(weight) for weight in group_weights(layout, routed=False)]
    for number, layer in layout.layers.items():
        iterate = builder.iter_stacked if layer.stacks else builder.iter_unstacked
        modules += iterate(number, layer)
    return modules


def mask_numbers(name: str) -> str:
    """`model.layers.3.mlp` becomes `model.layers.*.mlp`."""
    return _NUMBER.sub("*", name)


class _ModuleBuilder:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._tensors = layout, layout.tensors
        model_config = layout.model_config
        self._config = model_config.parse_quantization_config()
        # With two configs, each engine reads only one, so they must agree.
        self._inline_config = None
        if model_config.hf_quant_config and get_inline_settings(model_config.sections):
            self._inline_config = QuantizationConfig(model_config.sections, {})

    def build_unrouted(self, weight: Weight) -> Module:
        name, tensors = weight.module, weight.tensor_names
        if kind := find_declaration_kind(self._layout, weight):
            return self._build(name, tensors, _get_signature(weight), None, kind)
        comparison = FormatComparison(weight.tensors["weight"].dtype.lower())
        return Module(name, tensors, weight.size, comparison, None)

    def iter_stacked(self, number: int, layer: Layer) -> Iterator[Module]:
        """The format of a stack is that of its first slice."""
        for expert in sorted({0, *layer.names_by_expert}):
            for weight in self._list_weights(number, expert):
                names, signature = weight.tensor_names, _get_signature(weight)
                if all(name in self._tensors for name in names.values()):
                    yield self._build(weight.module, names, signature, range(expert, expert + 1))
                elif expert == 0:
                    names = {r: n if n in self._tensors else n[:-2] for r, n in names.items()}
                    stack = self._build(weight.module, names, signature, range(layer.stacked_count))
                    yield msgspec.structs.replace(stack, is_stack=True)

    def iter_unstacked(self, number: int, layer: Layer) -> Iterator[Module]:
        """Experts that differ only in their id are grouped into weights once, for speed."""
        templates: dict[tuple[object, ...], list[tuple[str, dict[str, str], Signature]]] = {}
        for expert, names in sorted(layer.names_by_expert.items()):
            prefix = f"{layer.block.name}.experts.{expert}."
            # A slice of a stack has its id last, and keeps its whole name.
            prefix = prefix if all(name.startswith(prefix) for name in names) else ""
            start = len(prefix)
            key = tuple([(n[start:], (t := self._tensors[n]).dtype, t.shape) for n in names])
            if key not in templates:
                templates[key] = [
                    (
                        weight.module[start:],
                        {role: name[start:] for role, name in weight.tensor_names.items()},
                        _get_signature(weight),
                    )
                    for weight in self._list_weights(number, expert)
                ]
            for module, suffixes, signature in templates[key]:
                tensors = {role: prefix + suffix for role, suffix in suffixes.items()}
                yield self._build(prefix + module, tensors, signature, range(expert, expert + 1))

    def _list_weights(self, layer: int, expert: int) -> list[Weight]:
        """One for each module, so a fused gate and up appear once."""
        projections = self._layout.get_expert(layer, expert).projections.values()
        return list({weight.module: weight for weight in projections}.values())

    def _sum_sizes(self, tensors: dict[str, str]) -> int:
        return sum([self._tensors[name].length for name in tensors.values()])

    def _build(
        self,
        name: str,
        tensors: dict[str, str],
        signature: Signature,
        experts: range | None,
        kind: ModuleKind = "Linear",
    ) -> Module:
        declared = self._config.get_spec(name, kind)
        comparison = _compare_signature(signature, declared, bool(self._config.settings))
        if self._inline_config and not comparison.mismatch:
            inline = self._inline_config.get_spec(name, kind)
            if inline.name and inline.name != (declared.name or DENSE.name):
                mismatch = f"config.json says {describe_spec(inline)}, unlike hf_quant_config.json"
                comparison = comparison._replace(mismatch=mismatch)
        return Module(name, tensors, self._sum_sizes(tensors), comparison, kind, experts)


@lru_cache(maxsize=4096)
def _compare_signature(
    signature: Signature, declared: QuantizationSpec, has_config: bool
) -> FormatComparison:
    comparison = compare_formats({tensor.role: tensor for tensor in signature}, declared)
    if comparison.is_quantized and not has_config and not comparison.mismatch:
        stored = "an unknown format" if comparison.stored == UNKNOWN else comparison.stored
        return comparison._replace(mismatch=f"stored in {stored}, and no config declares it")
    return comparison


def _get_signature(weight: Weight) -> Signature:
    tensors = weight.get_upright_tensors()
    return tuple(_RoleMetadata(role, t.dtype, t.shape) for role, t in tensors.items())
