"""The weights of one checkpoint as the audit lists them, each with its kind and declared format."""

import re
from collections.abc import Iterator
from functools import cached_property

import msgspec

from hotslice.checkpoint.grouping import group_weights
from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.checkpoint.module_kinds import classify_weight, find_declaration_kind
from hotslice.checkpoint.weight import Weight
from hotslice.formats.schemes import QuantizationSpec

# Tensors that a quantizer adds to describe activations or the KV cache.
_ACTIVATION_SCALE = re.compile(
    r"\._?(?:[qkv]|kv|prob|input|output|activation)_(?:global_)?(?:scale|zero_point)$|\._amax$"
)
# Buffers that only some versions of transformers save, and that every version recomputes.
_RECOMPUTED = re.compile(r"\.(?:inv_freq|position_ids|masked_bias|attn\.bias|attention\.bias)$")
_WRAPPERS = re.compile(r"^(?:(?:model|transformer|language_model|backbone)\.)+")
_MOE_BLOCK = re.compile(r"\.(?:block_sparse_moe|feed_forward|ffn|moe)\.")
_ROUTER = re.compile(r"\.router(?:\.layer)?\.")
_TIEABLE = re.compile(
    r"(?:^|\.)(?:embed_tokens|wte|(?:word|tok)_embeddings|embed(?:dings?)?|lm_head|head)\.weight$"
)
_UNDECLARED = QuantizationSpec()


class DescribedWeight(msgspec.Struct, frozen=True, array_like=True, gc=False):
    weight: Weight
    spec: QuantizationSpec
    kind: str  # a `ModuleKind`, or `bias`, `router bias` or `scale`
    layer: int | None
    is_mtp: bool

    @property
    def is_tieable(self) -> bool:
        """Whether it is the language model's token embedding or its head."""
        is_outer = self.layer is None and not self.is_mtp and self.kind in ("embedding", "head")
        return is_outer and bool(_TIEABLE.search(self.weight.name))


class WeightCatalog:
    def __init__(self, metadata: CheckpointMetadata) -> None:
        self.layout = metadata.layout
        self._config = metadata.model_config.parse_quantization_config()

    @cached_property
    def weights(self) -> dict[str, DescribedWeight]:
        """All but the routed experts, by name."""
        groups = group_weights(self.layout, routed=False)
        return {w.name: self._describe(w) for group in groups for w in _split_bias(group)}

    @cached_property
    def has_mtp(self) -> bool:
        return bool(self.layout.mtp_layers) or any(w.is_mtp for w in self.weights.values())

    def describe_experts(self, layer: int) -> dict[int, dict[str, DescribedWeight]]:
        """By expert id, then by projection."""
        stored, is_mtp = self.layout.layers.get(layer), layer in self.layout.mtp_layers
        return {
            expert: {
                name: DescribedWeight(
                    weight, self._config.get_spec(weight.module), "routed expert", layer, is_mtp
                )
                for name, weight in self.layout.get_expert(layer, expert).projections.items()
            }
            for expert in (stored.ids if stored else ())
        }

    def find_tied_weight(self, absent: DescribedWeight) -> DescribedWeight | None:
        """The embedding that stands in for an absent head, or the reverse."""
        if not absent.is_tieable:
            return None
        sections = self.layout.model_config.sections
        flags = [s["tie_word_embeddings"] for s in sections if "tie_word_embeddings" in s]
        stored = [weight for weight in self.weights.values() if weight.is_tieable]
        # transformers 4 ties them by default, and omits default values from a config.
        is_tied = (any(flags) or not flags) and len(stored) == 1
        return stored[0] if is_tied and stored[0].kind != absent.kind else None

    def excludes_layer(self, layer: int | None) -> bool:
        """Whether the config declares a model that ends before `layer`, and the tensors agree."""
        count = self.layout.model_config.get_int("num_hidden_layers")
        return (
            layer is not None and count is not None and count <= layer and layer not in self._layers
        )

    @cached_property
    def _layers(self) -> set[int | None]:
        return {*self.layout.layers, *(weight.layer for weight in self.weights.values())}

    def _describe(self, weight: Weight) -> DescribedWeight:
        module_kind, layer = classify_weight(self.layout, weight)
        kind: str = module_kind
        if _ACTIVATION_SCALE.search(weight.name):
            kind = "scale"
        elif "bias" in weight.name.rpartition(".")[2]:
            kind = "router bias" if module_kind == "router" else "bias"
        declared_as = find_declaration_kind(self.layout, weight)
        spec = self._config.get_spec(weight.module, declared_as) if declared_as else _UNDECLARED
        return DescribedWeight(weight, spec, kind, layer, self.layout.is_mtp(weight.name))


def is_recomputed_buffer(name: str) -> bool:
    return bool(_RECOMPUTED.search(name))


def normalize_name(name: str) -> str:
    """The name without the parts that differ between releases of transformers."""
    return _ROUTER.sub(".gate.", _MOE_BLOCK.sub(".mlp.", _WRAPPERS.sub("", name)))


def _split_bias(weight: Weight) -> Iterator[Weight]:
    """A bias is a parameter of its own, and gets its own row."""
    tensors, names = dict(weight.tensors), dict(weight.tensor_names)
    if "bias" in tensors:
        name = names.pop("bias")
        yield Weight(name, name, {"weight": tensors.pop("bias")}, {"weight": name})
    yield msgspec.structs.replace(weight, tensors=tensors, tensor_names=names)
