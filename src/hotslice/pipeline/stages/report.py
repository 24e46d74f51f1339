"""The `report` stage: the parts' results as tables, checksums and reports."""

from collections import defaultdict
from typing import Any

from hotslice.files import encode_sha256sums, encode_table, read_json
from hotslice.pipeline.dependencies.inputs import MANIFEST, list_checkpoint_jobs
from hotslice.pipeline.job import Job
from hotslice.pipeline.results import JobId
from hotslice.pipeline.selection_table import SelectionNotes
from hotslice.pipeline.stages.report_files import update_report
from hotslice.report.checksums import build_value_checksums
from hotslice.report.document import build_document
from hotslice.report.terminal import describe_report
from hotslice.report.verification import build_verification_section
from hotslice.verify.result import PartVerification
from hotslice.verify.tables import VERIFICATION_COLUMNS, iter_rows

# The keys of report.json, by the fields of `TransferCounts`.
_TRANSFER_KEYS = {
    "requested_bytes": "bytes_wanted",
    "reused_bytes": "bytes_reused",
    "fetched_bytes": "bytes_fetched",
    "request_count": "requests",
}


def write_reports(job: Job) -> None:
    results, index = job.results, job.graph.part_index
    parts = [read_json(results.get_part(name).verified, PartVerification) for name in index.parts]
    findings = [finding for part in parts for finding in part.findings]
    notes: SelectionNotes = read_json(results.selection_notes, SelectionNotes)
    checksums = build_value_checksums(findings)

    section = build_verification_section(
        findings,
        index.checkpoint_experts,
        index.checkpoint_expert_count,
        notes.scores,
        notes.score_share,
    )
    section.summary |= {"root": checksums["root"], "cost": _summarize_cost(job)}
    section.provenance = {
        "assignment_sha256": notes.assignment_sha256,
        "device": ", ".join(sorted({part.device for part in parts})),
        "device_fallback": next(filter(None, (part.fallback_reason for part in parts)), None),
    }
    with update_report(job, section):
        rows = iter_rows(findings, VERIFICATION_COLUMNS)
        job.write(results.verification, encode_table(VERIFICATION_COLUMNS, rows))
        job.write_json(results.checksums, checksums, indent=True)
        job.write(results.sha256sums, encode_sha256sums(_list_file_digests(job)))
    job.record.summary = describe_report(build_document([section]))


def _list_file_digests(job: Job) -> dict[str, str]:
    """Reuses the digests taken on arrival; rehashing would hide later corruption."""
    digests = job.record.outputs | job.read_record(JobId("gather_experts")).outputs
    for download in job.graph.list_part_jobs("download"):
        outputs = job.read_record(download).outputs
        if any((job.results.root / name).exists() for name in outputs):  # Else it was released.
            digests |= outputs
    return digests


def _summarize_cost(job: Job) -> dict[str, Any]:
    """Each part counts with its latest job, which may belong to an earlier command."""
    graph, run = job.graph, job.run
    sides = ["source", *(["reference"] if run.reference else [])]
    stages = ["download", *(["sample"] if run.fetches_reference else []), "verify"]
    records = defaultdict(list)
    for finished in (
        *(each for side in sides for each in list_checkpoint_jobs(side)),
        *(JobId("select"), MANIFEST),
        *(each for stage in stages for each in graph.list_part_jobs(stage)),
    ):
        records[finished.stage].append(job.read_record(finished))

    def sum_transfers(stage: str) -> dict[str, int]:
        transfers = [record.transfer for record in records.get(stage, ())]
        return {key: sum(t[field] for t in transfers) for field, key in _TRANSFER_KEYS.items()}

    return {
        "checkpoint_bytes": graph.part_index.checkpoint_size,
        "source": sum_transfers("download"),
        "reference": sum_transfers("sample"),
        "job_seconds": {
            stage: round(sum(record.seconds for record in own), 3) for stage, own in records.items()
        },
    }
