"""What the headers tell about a weight and its reference, and about gate and up as a pair."""

from collections.abc import Callable, Iterable, Iterator

from hotslice.checkpoint.weight import Weight
from hotslice.formats.schemes import Shape
from hotslice.verify.reasons import Reason, ReasonCode
from hotslice.verify.result import VerificationResult
from hotslice.verify.sampling import WeightSampler

NO_REFERENCE = Reason("unverified", ReasonCode.NO_REFERENCE)
NOT_IN_REFERENCE = Reason("unverified", ReasonCode.NOT_IN_REFERENCE)
_UP_NAMES = {"gate_proj": "up_proj", ".w1.": ".w3."}


def create_result(name: str, weight: Weight | None, **fields: object) -> VerificationResult:
    if weight and weight.key:
        fields = weight.key._asdict() | fields
    return VerificationResult(name=name, module=weight.module if weight else "", **fields)  # type: ignore[arg-type]


def compare_headers(source: WeightSampler, reference: WeightSampler) -> Reason | None:
    """Why the values cannot be compared, if the headers show that."""
    if source.error:
        return None
    if reference.error:
        return Reason("unverified", ReasonCode.REFERENCE_UNREADABLE, str(reference.error))
    shapes = _get_parameter_shape(source), _get_parameter_shape(reference)
    # A header does not give the width of padded rows, so it is compared once they are read.
    is_padded = any("weight_shape" in side.tensors for side in (source, reference))
    return None if is_padded and shapes[0][:1] == shapes[1][:1] else compare_shapes(*shapes)


def compare_shapes(shape: Shape, expected: Shape) -> Reason | None:
    if shape == expected:
        return None
    detail = f"{list(shape)} here, {list(expected)} there"
    is_transposed = len(shape) > 1 and shape == (*expected[:-2], *expected[-2:][::-1])
    return Reason(
        "fail", ReasonCode.SHAPE_DIFFERS, detail + ", so it is transposed" * is_transposed
    )


def check_gate_up_pairs(
    results: Iterable[VerificationResult],
    verify_crossed: Callable[[str, str], VerificationResult],
    map_calls: Callable[..., Iterable[object]] = map,
) -> None:
    """`verify_crossed(a, b)` verifies the source's weight `a` against the reference's `b`."""

    def name_swap(gate: VerificationResult, up: VerificationResult) -> None:
        crossed = verify_crossed(gate.name, up.name)
        if crossed.rows_compared and crossed.status != "fail":
            swap = Reason("fail", ReasonCode.GATE_UP_SWAPPED, "gate holds the reference's up")
            gate.reasons[0] = up.reasons[0] = swap

    unrelated = []
    for gate, up in _iter_gate_up_pairs(results):
        scales = gate.global_scale, up.global_scale
        if all(r.reasons and r.reasons[0].code == ReasonCode.UNRELATED for r in (gate, up)):
            unrelated.append((gate, up))
        # Serving engines fuse an expert's gate and up, and apply gate's global scale to both.
        if gate.key and all(scales) and scales[0] != scales[1]:
            detail = "{:.6g} and {:.6g}".format(*scales)
            failed = [result for result in (gate, up) if result.status == "fail"]
            for result in failed or (gate, up):
                result.add_reason(Reason("warn", ReasonCode.GLOBAL_SCALES_DIFFER, detail))
    list(map_calls(lambda pair: name_swap(*pair), unrelated))


def _iter_gate_up_pairs(
    results: Iterable[VerificationResult],
) -> Iterator[tuple[VerificationResult, VerificationResult]]:
    by_name = {result.name: result for result in results}
    for name, gate in by_name.items():
        for gate_name, up_name in _UP_NAMES.items():
            if gate_name in name and (up := by_name.get(name.replace(gate_name, up_name))):
                yield gate, up


def _get_parameter_shape(sampler: WeightSampler) -> Shape:
    stored = sampler.weight.tensors[sampler.codes_role].shape
    return sampler.shape if len(stored) == 2 or sampler.codes_role != "weight" else stored
