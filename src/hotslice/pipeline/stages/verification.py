"""The `sample` and `verify` stages of one part."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hotslice.checkpoint.weight import Expert, Weight
from hotslice.errors import HotsliceError
from hotslice.pipeline.fetching import fetch_outputs, open_reader, restore_links
from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import Part
from hotslice.pipeline.results import JobId
from hotslice.pipeline.stages.experts import list_expert_links
from hotslice.pipeline.stages.samples import PartSamples
from hotslice.verify.result import PartVerification, VerificationResult

if TYPE_CHECKING:
    from hotslice.verify.backends.selection import SelectedBackend

log = logging.getLogger(__name__)


def fetch_samples(job: Job) -> None:
    samples = PartSamples(job.results, job.part, job.graph.samplings[job.id.scope])
    _restore_experts(job, samples.part)
    links = samples.list_links(samples.part.experts)
    job.remove(path for path in job.part.samples.glob("*") if path not in links)
    with open_reader(job, samples.reference_part.location, samples.reference_part.files) as reader:
        fetch_outputs(job, reader, links)


def verify_part(job: Job) -> None:
    from hotslice.verify.verifier import WeightVerifier

    sampling = job.graph.samplings[job.id.scope] if job.run.reference else None
    samples = PartSamples(job.results, job.part, sampling)
    part = samples.part
    weights = (weight for expert in part.experts for weight in expert.projections.values())
    backend = open_backend(job, weights, list(job.graph.part_index.parts).index(job.id.scope))
    verifier = WeightVerifier(backend, job.config.verify.min_cosine, compute_digests=True)

    _restore_experts(job, part)
    _restore_samples(job, samples, part.experts)
    results = samples.pairs.verify(verifier, part.layer_sizes, job.threads)
    failed = {(result.layer, result.expert) for result in results if result.status == "fail"}
    suspects = [expert for expert in part.experts if (expert.layer, expert.id) in failed]
    if suspects and _fetch_again(job, samples, suspects):
        results = samples.pairs.verify(verifier, part.layer_sizes, job.threads)
    job.write_json(job.part.verified, collect_results(backend, results))


def open_backend(job: Job, weights: Iterable[Weight], job_index: int) -> "SelectedBackend":
    """`weights` are those that the job decodes in full."""
    from hotslice.verify.backends.selection import choose_backend, count_quantized_values

    return choose_backend(
        job.config.verify.device,
        value_count=count_quantized_values(weights),
        thread_count=job.threads,
        job_index=job_index,
    )


def collect_results(
    backend: "SelectedBackend", results: list[VerificationResult]
) -> PartVerification:
    log.info("on %s: %s", backend.device_name, dict(Counter(r.status for r in results)))
    return PartVerification(backend.device_name, results, backend.fallback_reason)


def defer_refetch(job: Job, error: HotsliceError) -> None:
    """Make the next run repeat `job`, so that a failure that was never confirmed is not final."""
    log.warning("the failed weights could not be fetched a second time: %s", error)
    job.record.input_digest = ""


def _fetch_again(job: Job, samples: PartSamples, experts: list[Expert]) -> bool:
    """A reply can be corrupted in transit, so a weight is fetched twice before it fails.

    Returns whether other bytes arrived. With no network, the failures stand until the next run.
    """
    try:
        is_changed = _restore_experts(job, replace(samples.part, experts=experts), refetch=True)
        samples.pairs.discard_samples(experts)  # They depend on the source's blank rows.
        return _restore_samples(job, samples, experts, refetch=True) or is_changed
    except HotsliceError as error:
        defer_refetch(job, error)
        return False


def _restore_experts(job: Job, part: Part, *, refetch: bool = False) -> bool:
    with open_reader(job, part.location, part.files) as reader:
        links = list_expert_links(job.results, part)
        return restore_links(job, JobId("download", job.id.scope), reader, links, refetch=refetch)


def _restore_samples(
    job: Job, samples: PartSamples, experts: list[Expert], *, refetch: bool = False
) -> bool:
    if not job.run.fetches_reference:
        return False
    with open_reader(job, samples.reference_part.location, samples.reference_part.files) as reader:
        links = samples.list_links(experts)
        return restore_links(job, JobId("sample", job.id.scope), reader, links, refetch=refetch)
