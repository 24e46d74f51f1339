"""The stages of the `audit` target, and the audit of an output model."""

import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from hotslice.checkpoint.header import read_header
from hotslice.checkpoint.index import Index, encode_weight_map
from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.checkpoint.model_config import CONFIG_FILE, QUANT_CONFIG_FILE
from hotslice.checkpoint.weight_reader import WeightReader
from hotslice.errors import HotsliceError
from hotslice.files import encode_table, read_json
from hotslice.pipeline.config import REMOTE_COVERAGE
from hotslice.pipeline.dependencies.audit import RECIPE_FILE, AuditPaths
from hotslice.pipeline.job import Job
from hotslice.pipeline.parts import read_metadata
from hotslice.pipeline.progress_file import write_progress
from hotslice.pipeline.results import ModelPaths
from hotslice.pipeline.stages.audit_refetch import refetch_weights
from hotslice.pipeline.stages.manifest import match_reference_experts
from hotslice.pipeline.stages.report_files import update_report
from hotslice.pipeline.stages.verification import collect_results, defer_refetch, open_backend
from hotslice.report.audit import build_audit_section
from hotslice.storage.location import Location
from hotslice.storage.opening import open_source
from hotslice.verify.audit.plan import AuditOverview, AuditPart, AuditPlan, plan_audit
from hotslice.verify.audit.summary import describe_cost, describe_results
from hotslice.verify.result import PartVerification, VerificationResult
from hotslice.verify.tables import AUDIT_COLUMNS, iter_rows

MAX_RECIPE_SIZE = 1 << 20
PROGRESS_SECONDS = 0.5


def write_audit_plan(job: Job) -> None:
    paths, (source, reference) = AuditPaths(job.results), _read_checkpoints(job)
    mapping = match_reference_experts(job, source, reference)
    plan = _plan(job, source, reference, _read_recipes(source, reference), expert_mapping=mapping)
    for path in paths.root.glob("layers-*"):
        if (name := path.name.partition(".")[0]) not in plan.parts:
            path.unlink()
            shutil.rmtree(job.results.records / "audit_part" / name, ignore_errors=True)
    digests = {name: job.write_json(paths.get_plan(name), p) for name, p in plan.parts.items()}
    job.write_json(paths.digests, digests)
    job.write_json(paths.overview, plan.overview)
    job.record.summary = list(describe_cost(plan.overview))


def audit_part(job: Job) -> None:
    paths, name = AuditPaths(job.results), job.id.scope
    overview = read_json(paths.overview, AuditOverview)
    # With fewer parts than jobs that may run at once, each can have more connections.
    connections = max(job.connections, job.config.download.connections // len(overview.part_names))
    part = read_json(paths.get_plan(name), AuditPart)
    job.write_json(paths.get_results(name), _run_part(job, name, part, overview, connections))


def write_audit_report(job: Job) -> None:
    paths = AuditPaths(job.results)
    overview = read_json(paths.overview, AuditOverview)
    parts = (read_json(paths.get_results(name), PartVerification) for name in overview.part_names)
    _write_results(job, "source", [r for part in parts for r in part.findings], overview, "weight")


def audit_model(
    job: Job,
    model: ModelPaths,
    shard_digests: Mapping[str, str],
    configs: Mapping[str, dict[str, Any]],
    kept: Mapping[int, Sequence[int]],
    *,
    routed: bool = False,
    donors: Sequence[CheckpointMetadata] = (),
) -> None:
    """Audit a model that is not published yet. `kept` has the source's ids of its experts.

    `donors` are the checkpoints other than the source that some of its modules come from.
    """
    source, reference = _read_checkpoints(job)
    originals = match_reference_experts(job, source, reference)
    mapping = {
        layer: [originals[layer][id_] for id_ in ids] if layer in originals else ids
        for layer, ids in kept.items()
    }
    mapping = {**originals, **mapping}
    recipes = _read_recipes(source, reference)
    options = {"expert_mapping": mapping, "routed": routed, "origins": [source, *donors]}

    def run_audit(digests: Mapping[str, str]) -> tuple[AuditPlan, list[VerificationResult]]:
        metadata = _read_staged_model(job, model, digests, configs, source)
        plan = _plan(job, metadata, reference, recipes, **options)
        parts = (_run_part(job, *i, plan.overview, job.connections) for i in plan.parts.items())
        return plan, [result for part in parts for result in part.findings]

    plan, results = run_audit(shard_digests)
    pairs = zip((pair for part in plan.parts.values() for pair in part.pairs), results, strict=True)
    failed = [p.source.weight for p, result in pairs if p.source and result.status == "fail"]
    try:
        corrected = refetch_weights(job, model, failed)
    except HotsliceError as error:
        defer_refetch(job, error)
        corrected = {}
    if corrected:
        plan, results = run_audit({**shard_digests, **corrected})
    plan.overview.pruned_layers = []  # The model's own summary describes the selection.
    noun = "weight" if routed else "other weight"
    _write_results(job, model.root.name, results, plan.overview, noun)


def _read_checkpoints(job: Job) -> tuple[CheckpointMetadata, CheckpointMetadata | None]:
    source = read_metadata(job.results.source)
    return source, read_metadata(job.results.reference, like=source) if job.run.reference else None


def _read_recipes(*sides: CheckpointMetadata | None) -> str:
    texts = []
    for side in filter(None, sides):
        is_listed = side.listing is not None and RECIPE_FILE in side.listing.files
        if is_listed or side.location.kind == "folder":
            with open_source(side.location) as source:
                texts.append(source.read_file(RECIPE_FILE, MAX_RECIPE_SIZE) or b"")
    return b"\n".join(texts).decode(errors="replace")


def _read_staged_model(
    job: Job,
    model: ModelPaths,
    shard_digests: Mapping[str, str],
    configs: Mapping[str, dict[str, Any]],
    like: CheckpointMetadata,
) -> CheckpointMetadata:
    location, headers = Location("folder", str(job.results.root)), {}
    with open_source(location) as directory:
        for name, sha256 in shard_digests.items():
            shard = job.results.get_name(job.locate_output(model.staging / name, sha256))
            headers[shard] = read_header(directory, shard)
    weight_map = {tensor: shard for shard, header in headers.items() for tensor in header.header}
    config, quant_config = (configs.get(name, {}) for name in (CONFIG_FILE, QUANT_CONFIG_FILE))
    return CheckpointMetadata(
        Index(location, config, quant_config, None, encode_weight_map(weight_map)), headers, like
    )


def _plan(
    job: Job,
    source: CheckpointMetadata,
    reference: CheckpointMetadata | None,
    recipe: str,
    **options: Any,
) -> AuditPlan:
    run, settings = job.run, job.config.verify
    is_sampled = settings.coverage == "auto" and source.location.kind != "folder"
    return plan_audit(
        source,
        reference,
        coverage=REMOTE_COVERAGE if is_sampled else run.coverage,
        seed=settings.seed,
        whole_count=settings.whole_tensors,
        recipe=recipe,
        part_size=run.part_size,
        coalescing=run.coalescing,
        **options,
    )


def _run_part(
    job: Job, name: str, part: AuditPart, overview: AuditOverview, connections: int
) -> PartVerification:
    from hotslice.verify.audit.runner import PartAuditor
    from hotslice.verify.verifier import WeightVerifier

    weights = [pair.source.weight for pair in part.pairs if pair.source and part.source.is_local]
    backend = open_backend(job, weights, overview.part_names.index(name))
    request_count = max(overview.source.request_count + overview.reference.request_count, 1)
    with ExitStack() as stack:
        readers = [
            stack.enter_context(
                WeightReader(
                    side.location,
                    side.files,
                    job.run.store,
                    connections=max(round(connections * cost.request_count / request_count), 1),
                    coalescing=job.run.coalescing,
                    cache_size=None if side.is_local else job.run.store_size,
                )
            )
            for side, cost in ((part.source, overview.source), (part.reference, overview.reference))
            if side
        ]
        remote = [reader for reader in readers if reader.location.kind != "folder"]
        next_report_time = 0.0

        def report_progress() -> None:
            nonlocal next_report_time
            if remote and time.monotonic() >= next_report_time:
                next_report_time = time.monotonic() + PROGRESS_SECONDS
                counts = [reader.get_counts() for reader in remote]
                reused_bytes = min(sum(c.reused_bytes for c in counts), part.remote_bytes)
                fetched_bytes = sum(c.fetched_bytes for c in counts)
                path = job.results.get_progress_file(job.id)
                write_progress(path, reused_bytes, fetched_bytes, part.remote_bytes)

        verifier = WeightVerifier(backend, job.config.verify.min_cosine)
        auditor = PartAuditor(part, verifier, *readers, keep_samples=not job.graph.is_releasing)
        results = auditor.run(job.threads, report_progress, partial(defer_refetch, job))
        if remote:
            write_progress(job.results.get_progress_file(job.id), 0, *[part.remote_bytes] * 2)
    return collect_results(backend, results)


def _write_results(
    job: Job,
    subject: str,
    results: Sequence[VerificationResult],
    overview: AuditOverview,
    noun: str,
) -> None:
    with update_report(job, build_audit_section(subject, results, overview)):
        job.write(job.results.audit, encode_table(AUDIT_COLUMNS, iter_rows(results, AUDIT_COLUMNS)))
    failures = [result.name for result in results if result.status == "fail"]
    job.write_json(AuditPaths(job.results).get_failures(subject), failures)
    job.record.summary = [
        *describe_results(results, overview, noun),
        ("Table", str(job.results.audit)),
    ]
