"""Verifying fetched routed experts: every byte of the source, and samples of the reference."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hotslice.checkpoint.families import PROJECTIONS
from hotslice.checkpoint.model_config import ModelConfig
from hotslice.checkpoint.naming import format_projection_name
from hotslice.checkpoint.weight import Expert, ProjectionKey, TensorInfo
from hotslice.formats.packed import RawTensor
from hotslice.verify import pairing
from hotslice.verify.reasons import Reason, ReasonCode
from hotslice.verify.result import VerificationResult
from hotslice.verify.sampled_weight import SampledWeight, limit_thread_count
from hotslice.verify.sampling import Sample, WeightSampler
from hotslice.verify.seeding import Sampling

if TYPE_CHECKING:
    from hotslice.verify.verifier import WeightVerifier

RawTensors = Mapping[str, RawTensor]
TensorSet = Mapping[str, TensorInfo]
DrawnSample = tuple[WeightSampler, Sample] | Reason  # the reference's, or why there is none


@dataclass(frozen=True)
class ExpertReference:
    """`read_tensors` maps one set of `list_sample_entries`, or any set if `is_local`."""

    experts: Mapping[tuple[int, int], Expert]  # by the source's layer and expert id
    model_config: ModelConfig
    sampling: Sampling
    read_tensors: Callable[[TensorSet], RawTensors]
    is_local: bool


class ExpertPairs:
    """The projections of `experts`, each with its reference. `read_expert` maps an expert anew."""

    def __init__(
        self,
        experts: Sequence[Expert],
        model_config: ModelConfig,
        read_expert: Callable[[Expert], RawTensors] | None,
        reference: ExpertReference | None,
    ) -> None:
        self._experts = {(expert.layer, expert.id): expert for expert in experts}
        self._read_expert, self._reference = read_expert, reference
        self._samples: dict[ProjectionKey, DrawnSample] = {}
        self._declared_count = model_config.expert_count
        self._config = model_config.parse_quantization_config()
        self._reference_config = (
            reference.model_config.parse_quantization_config() if reference else self._config
        )

    def list_sample_entries(self, experts: Iterable[Expert]) -> Iterator[TensorSet]:
        """What to fetch of the reference. Without `read_expert`, blank rows are not included."""
        for key in _list_keys(experts):
            if not isinstance(drawn := self._get_sample(key), Reason):
                yield from drawn[0].list_entries(drawn[1], ["bias"])

    def discard_samples(self, experts: Iterable[Expert]) -> None:
        for key in _list_keys(experts):
            self._samples.pop(key, None)

    def verify(
        self, verifier: "WeightVerifier", layer_sizes: Mapping[int, int], thread_count: int
    ) -> list[VerificationResult]:
        """A result for each projection. `layer_sizes` counts the experts stored in each layer."""
        keys = {format_projection_name(*key): key for key in self._list_projections()}

        def verify_pair(name: str, reference_name: str) -> VerificationResult:
            key = keys[name]
            weight = self._experts[key[:2]].projections.get(key.projection)
            result = pairing.create_result(name, weight, **key._asdict())
            if weight is None:
                detail = "other experts or the reference have it"
                result.add_reason(Reason("fail", ReasonCode.PROJECTION_MISSING, detail))
                return result
            source = self._open_source(key)
            drawn = self._get_sample(
                keys[reference_name], source if name == reference_name else None
            )
            if isinstance(drawn, Reason) and source.find_format_error() is None:
                result.add_reason(drawn)
            reference = None if isinstance(drawn, Reason) else self._open_reference(*drawn)
            verifier.verify(result, source, reference)
            return result

        originals = self._reference.experts if self._reference else {}
        weights = (
            [side.projections.get(key.projection) for side in sides if side]
            for key in keys.values()
            for sides in [(self._experts[key[:2]], originals.get(key[:2]))]
        )
        is_smoothed = self._config.mentions_awq or self._reference_config.mentions_awq
        thread_count = limit_thread_count(thread_count, weights, smoothed=is_smoothed)
        with ThreadPoolExecutor(thread_count) as pool:
            results = list(pool.map(verify_pair, keys, keys))
            pairing.check_gate_up_pairs(results, verify_pair, pool.map)
        for result, key in zip(results, keys.values(), strict=True):
            result.add_reason(check_expert_count(layer_sizes[key.layer], self._declared_count))
        return results

    def _list_projections(self) -> Iterator[ProjectionKey]:
        """Each expert's own projections, and those that its layer or its reference has."""
        in_layer: dict[int, set[str]] = defaultdict(set)
        for expert in self._experts.values():
            in_layer[expert.layer].update(expert.projections)
        for key, expert in self._experts.items():
            original = self._reference and self._reference.experts.get(key)
            expected = {*in_layer[expert.layer], *(original.projections if original else ())}
            names = [name for name in PROJECTIONS if name in expected]
            is_standard = expert.projections.keys() & PROJECTIONS
            yield from (
                ProjectionKey(*key, name) for name in (names if is_standard else expert.projections)
            )

    def _open_source(self, key: ProjectionKey) -> SampledWeight:
        expert = self._experts[key[:2]]
        weight = expert.projections[key.projection]

        def load_tensors(_: range | None) -> RawTensors:
            tensors = self._read_expert(expert)  # type: ignore[misc]
            return {role: tensors[name] for role, name in weight.tensor_names.items()}

        sampler = WeightSampler(weight, self._config.get_spec(weight.module))
        return SampledWeight(sampler, sampler.whole, load_tensors)

    def _get_sample(self, key: ProjectionKey, source: SampledWeight | None = None) -> DrawnSample:
        if key not in self._samples:
            self._samples[key] = self._draw_sample(key, source or self._open_source(key))
        return self._samples[key]

    def _draw_sample(self, key: ProjectionKey, source: SampledWeight) -> DrawnSample:
        if self._reference is None:
            return pairing.NO_REFERENCE
        original = self._reference.experts.get(key[:2])
        weight = original.projections.get(key.projection) if original else None
        if weight is None:
            return pairing.NOT_IN_REFERENCE
        sampler = WeightSampler(weight, self._reference_config.get_spec(weight.module))
        if source.sampler.error or (self._read_expert and source.find_format_error()):
            return Reason("unverified", ReasonCode.UNKNOWN_FORMAT)
        if reason := pairing.compare_headers(source.sampler, sampler):
            return reason
        sampling = self._reference.sampling
        return sampler, sampler.draw_sample(
            sampling,
            whole=format_projection_name(*key) in sampling.whole,
            blank=source.blank if self._read_expert else None,
        )

    def _open_reference(self, sampler: WeightSampler, sample: Sample) -> SampledWeight:
        reference, weight = self._reference, sampler.weight
        assert reference

        def load_tensors(window: range | None) -> RawTensors:
            if reference.is_local:
                return reference.read_tensors(weight.tensors)
            entries = map(reference.read_tensors, sampler.list_entries(sample, ["bias"]))
            fetched = {name: tensor for entry in entries for name, tensor in entry.items()}
            return sampler.assemble(sample, fetched, window)

        return SampledWeight(sampler, sample, load_tensors)


def _list_keys(experts: Iterable[Expert]) -> Iterator[ProjectionKey]:
    return (ProjectionKey(e.layer, e.id, name) for e in experts for name in e.projections)


def check_expert_count(stored_count: int, declared_count: int | None) -> Reason | None:
    if declared_count in (None, stored_count):
        return None
    detail = f"{stored_count} stored, {declared_count} declared"
    return Reason("warn", ReasonCode.EXPERT_COUNT_DIFFERS, detail)
