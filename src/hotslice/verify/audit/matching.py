"""Matching every weight of a checkpoint with the reference's, from headers alone."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.checkpoint.naming import format_projection_name, parse_member
from hotslice.checkpoint.routers import find_routers
from hotslice.checkpoint.weight import ProjectionKey
from hotslice.verify.audit.renumbering import ExpertCut, plan_cut, renumber_name
from hotslice.verify.audit.weights import (
    DescribedWeight,
    WeightCatalog,
    is_recomputed_buffer,
    normalize_name,
)
from hotslice.verify.experts import check_expert_count
from hotslice.verify.pairing import NO_REFERENCE, NOT_IN_REFERENCE
from hotslice.verify.prior_rounding import PriorRounding
from hotslice.verify.reasons import Reason, ReasonCode, format_rows

_MISSING = Reason("fail", ReasonCode.WEIGHT_MISSING, "the reference has it")
_EXTRA = Reason("warn", ReasonCode.EXTRA_WEIGHT, "the reference does not have it")


class WeightPair(msgspec.Struct, array_like=True, gc=False):
    """One row of audit.tsv. `reason` is what matching alone has found."""

    name: str
    kind: str
    layer: int | None
    source: DescribedWeight | None
    reference: DescribedWeight | None
    reason: Reason | None = None
    key: ProjectionKey | None = None
    cut: ExpertCut | None = None
    prior_rounding: PriorRounding | None = None


class WeightMatcher:
    """`expert_mapping` gives, by layer, the reference's id for each expert of the source."""

    def __init__(
        self,
        source: CheckpointMetadata,
        reference: CheckpointMetadata | None,
        expert_mapping: Mapping[int, Sequence[int | None]],
    ) -> None:
        self._source = WeightCatalog(source)
        self._reference = WeightCatalog(reference) if reference else None
        self._mapping: dict[int | None, Sequence[int | None]] = {**expert_mapping}  # type: ignore[dict-item]
        # Weights of the reference that the source omits legitimately, counted by the cause.
        self.omissions: Counter[str] = Counter()

    def match_other_weights(self) -> Iterator[WeightPair]:
        """All but the routed experts."""
        source, reference = self._source, self._reference
        if reference is None:
            yield from (_pair(weight, None, NO_REFERENCE) for weight in source.weights.values())
            return
        originals = {
            new_name: weight
            for name, weight in reference.weights.items()
            for ids in [self._mapping.get(weight.layer)]
            if (new_name := renumber_name(name, ids) if ids else name)
        }
        unmatched = {name: w for name, w in originals.items() if name not in source.weights}
        by_alias = {normalize_name(name): name for name in unmatched}
        routers = {name for names in find_routers(reference.layout).values() for name in names}
        for name, weight in source.weights.items():
            original = (
                originals.get(name)
                or unmatched.pop(by_alias.get(normalize_name(name), name), None)
                or reference.find_tied_weight(weight)
            )
            pair = _pair(weight, original, None if original else self._explain_extra(weight))
            if original:
                member = parse_member(name)
                is_stack = member is not None and member.expert is None
                if is_stack or routers.intersection(original.weight.tensor_names.values()):
                    self._cut_reference(pair, original)
            yield pair
        for name, original in unmatched.items():
            if tied := source.find_tied_weight(original):
                yield WeightPair(name, original.kind, None, tied, original)
            elif not self._is_omitted(original):
                yield WeightPair(name, original.kind, original.layer, None, None, _MISSING)

    def match_experts(self) -> Iterator[WeightPair]:
        source, reference = self._source, self._reference
        for layer in sorted(
            {*source.layout.layers, *(reference.layout.layers if reference else ())}
        ):
            pairs = list(self._match_layer(layer))
            yield from pairs
            stored = source.layout.layers.get(layer)
            if stored and not any(pair.reason in (_MISSING, _EXTRA) for pair in pairs):
                declared_count = source.layout.model_config.expert_count
                if reason := check_expert_count(len(stored.ids), declared_count):
                    name = f"layers.{layer}.experts"
                    yield WeightPair(name, "routed expert", layer, None, None, reason)

    def _match_layer(self, layer: int) -> Iterator[WeightPair]:
        experts = self._source.describe_experts(layer)
        originals = self._reference.describe_experts(layer) if self._reference else {}
        if layer in self._mapping and originals:
            ids = self._mapping[layer]
            originals = {new: originals.get(old, {}) for new, old in enumerate(ids)}  # type: ignore[arg-type]
        usual = {name: None for expert in experts.values() for name in expert}
        for expert in sorted({*experts, *originals}):
            weights, expected = experts.get(expert, {}), originals.get(expert, {})
            for projection in weights | (expected or usual):
                weight, original = weights.get(projection), expected.get(projection)
                if weight is None and original and self._is_omitted(original):
                    continue
                reason = None
                if weight is None:
                    reason = (
                        _MISSING if original else _MISSING._replace(detail="other experts have it")
                    )
                elif self._reference is None:
                    reason = NO_REFERENCE
                elif original is None:
                    is_unmatched = expert in originals and not expected
                    reason = NOT_IN_REFERENCE if is_unmatched else self._explain_extra(weight)
                key = ProjectionKey(layer, expert, projection)
                name = format_projection_name(*key)
                yield WeightPair(
                    name, "routed expert", layer, weight, weight and original, reason, key
                )

    def _cut_reference(self, pair: WeightPair, original: DescribedWeight) -> None:
        assert self._reference
        layout, ids = self._reference.layout, self._mapping.get(original.layer)
        if not ids or original.layer not in layout.layers:
            return
        if unmatched := [row for row, expert in enumerate(ids) if expert is None]:
            failure = Reason("fail", ReasonCode.ROUTER_UNMATCHED, format_rows(unmatched))
            pair.reference = None
            pair.reason = failure if pair.kind == "router" else NOT_IN_REFERENCE
        else:
            kept_ids = [expert for expert in ids if expert is not None]
            pair.cut = plan_cut(layout, original.layer, original.weight, kept_ids)

    def _explain_extra(self, weight: DescribedWeight) -> Reason | None:
        assert self._reference
        if weight.kind == "scale" or is_recomputed_buffer(weight.weight.name):
            return None
        return NOT_IN_REFERENCE if weight.is_mtp and not self._reference.has_mtp else _EXTRA

    def _is_omitted(self, original: DescribedWeight) -> bool:
        """Whether the source may lack this weight of the reference, which is then counted."""
        source = self._source
        if original.kind == "scale" or is_recomputed_buffer(original.weight.name):
            return True
        # An MTP layer may hold copies of the model's embedding and head.
        if original.is_mtp and (not source.has_mtp or original.kind in ("embedding", "head")):
            cause = "multi-token prediction weights"
        elif source.excludes_layer(original.layer):
            cause = "weights of the layers past num_hidden_layers"
        else:
            return False
        self.omissions[cause] += 1
        return True


def _pair(
    weight: DescribedWeight, original: DescribedWeight | None, reason: Reason | None
) -> WeightPair:
    return WeightPair(weight.weight.name, weight.kind, weight.layer, weight, original, reason)
