"""The formats that a dequantized model's weights had before, whose error they still carry."""

from collections.abc import Iterable

from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.verify.audit.matching import WeightPair
from hotslice.verify.audit.weights import DescribedWeight, WeightCatalog, normalize_name
from hotslice.verify.prior_rounding import PriorRounding
from hotslice.verify.sampling import WeightSampler


def mark_dequantized(pairs: Iterable[WeightPair], origin: CheckpointMetadata) -> None:
    """Set `prior_rounding` where a dense weight of `pairs` is quantized in `origin`."""
    catalog = WeightCatalog(origin)
    by_name = {normalize_name(name): weight for name, weight in catalog.weights.items()}
    by_layer: dict[int, PriorRounding | None] = {}
    for pair in pairs:
        if not (pair.source and pair.reference) or _find_rounding(pair.source):
            continue
        if pair.key is None:
            original = by_name.get(normalize_name(pair.name))
            rounding = _find_rounding(original) if original else None
        else:
            # Experts may have been renumbered, so the layer's coarsest format applies to all.
            if pair.key.layer not in by_layer:
                experts = catalog.describe_experts(pair.key.layer).values()
                found = (_find_rounding(w) for expert in experts for w in expert.values())
                by_layer[pair.key.layer] = min(
                    filter(None, found), key=lambda r: r.element.bits, default=None
                )
            rounding = by_layer[pair.key.layer]
        pair.prior_rounding = pair.prior_rounding or rounding


def _find_rounding(described: DescribedWeight) -> PriorRounding | None:
    sampler = WeightSampler(described.weight, described.spec)
    if sampler.format is None or sampler.format.scheme.scales is None:
        return None
    return PriorRounding(
        sampler.format.scheme.element or sampler.tensors[sampler.codes_role].dtype,
        is_gptq=sampler.format.name == "gptq" or described.spec.compensated,
        spans_rows=sampler.format.block[0] > 1,
    )
