"""Keeping report.json and report.html consistent with the results beside them.

Each job that writes results stores a section under `state/`, and composes the report from all of
the sections. The report and the section are absent while the job changes those results.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from hotslice.files import encode_json, read_json, write_bytes
from hotslice.pipeline.job import Job
from hotslice.pipeline.model_status import describe_outdated_model
from hotslice.pipeline.records import find_record
from hotslice.pipeline.results import JobId, Results
from hotslice.report.document import Section, SectionName, build_document
from hotslice.storage.semaphore import POLL_SECONDS, try_lock


@contextmanager
def update_report(job: Job, section: Section) -> Iterator[None]:
    """The block writes the results that `section` describes."""
    from hotslice.pipeline.stages.report_provenance import describe_provenance

    results, path = job.results, job.results.get_report_section(section.name)
    with _remove_section(job, section.name):
        yield
        section.provenance |= describe_provenance(job, section.name in ("verification", "audit"))
        _write_shared(job, path, encode_json(section))
    job.record.shared_outputs = list(map(results.get_name, (path, results.report, results.page)))


def remove_verification(job: Job) -> None:
    """Delete verification.tsv, and leave in the report only what does not describe it."""
    results = job.results
    if results.verification.exists() or results.get_report_section("verification").exists():
        with _remove_section(job, "verification"):
            job.remove([results.verification])


def preload_report() -> Iterator[None]:
    """For a fork server, so that the last job of a fetch has only the results left to render."""
    from hotslice.pipeline.stages.report_provenance import describe_code
    from hotslice.report.page import preload_page

    yield
    describe_code()
    yield from preload_page()


def declare_page(job: Job) -> None:
    """`snakemake --report` includes only declared outputs, which are named after a job's record."""
    with _lock_report(job.results):
        if job.results.pruned.exists():  # Unchanged experts can make the model current again.
            job.registry.reload()
            _write_report(job)
            job.registry.save()
        _copy_page(job.results)


@contextmanager
def _remove_section(job: Job, name: SectionName) -> Iterator[None]:
    """Concurrent jobs wait for the block, after which the report is composed again."""
    results = job.results
    with _lock_report(results):
        job.registry.reload()
        job.remove([results.report, results.page, results.get_report_section(name)])
        try:
            yield
        finally:
            _write_report(job)
            job.registry.save()


def _lock_report(results: Results) -> FileIO:
    results.report_sections.mkdir(parents=True, exist_ok=True)
    while not (lock := try_lock(results.report_sections / "lock")):
        time.sleep(POLL_SECONDS)
    return lock


def _write_report(job: Job) -> None:
    if sections := list(_read_sections(job)):
        from hotslice.report.page import render_page

        _write_shared(job, job.results.report, encode_json(build_document(sections), indent=True))
        # A verification of format version 1 has no charts until the next fetch.
        if shown := [s for s in sections if s.charts or s.name != "verification"]:
            _write_shared(job, job.results.page, render_page(shown).encode())
            _copy_page(job.results)


def _copy_page(results: Results) -> None:
    if found := find_record(results, JobId("report")):
        write_bytes(found[0].with_suffix(".report.html"), results.page.read_bytes())


def _read_sections(job: Job) -> Iterator[Section]:
    """Those that are undamaged, and whose results the user has not removed."""
    results = job.results
    subjects: dict[SectionName, Path] = {  # The first that is present provides the provenance.
        "verification": results.verification,
        "audit": results.audit,
        "calibration": results.scores,
        "pruned": results.pruned,
        "exported": results.exported,
    }
    for name, subject in subjects.items():
        path = results.get_report_section(name)
        if subject.exists() and job.registry.has_known_digest(path):
            section = read_json(path, Section)
            if name == "pruned":
                section.summary["is_outdated"] = bool(describe_outdated_model(results))
            yield section


def _write_shared(job: Job, path: Path, content: bytes) -> None:
    """Other jobs replace the file, so its digest must not be in this job's record."""
    job.write(path, content)
    del job.record.outputs[job.results.get_name(path)]
