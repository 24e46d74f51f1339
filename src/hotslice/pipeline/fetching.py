"""A job's reads through the store: its `WeightReader`, its links and its progress."""

import logging
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.checkpoint.weight_reader import EntryDigest, TransferCounts, WeightReader
from hotslice.pipeline.job import Job
from hotslice.pipeline.progress_file import write_progress
from hotslice.pipeline.results import JobId
from hotslice.pipeline.scheduling import create_semaphore
from hotslice.storage.location import Location
from hotslice.storage.source import RemoteFile

log = logging.getLogger(__name__)

Links = Mapping[Path, StoreEntry]


def open_reader(job: Job, location: Location, files: Mapping[str, RemoteFile]) -> WeightReader:
    total = job.config.download.connections
    return WeightReader(
        location,
        files,
        job.run.store,
        connections=job.connections,
        coalescing=job.run.coalescing,
        semaphore=create_semaphore(job.results.state, total, job.connections),
    )


def fetch_links(job: Job, reader: WeightReader, links: Links) -> dict[Path, EntryDigest]:
    """Link each path to its entry, and report the progress and the transfer as the job's."""
    progress_file = job.results.get_progress_file(job.id)

    def report_progress(counts: TransferCounts) -> None:
        write_progress(
            progress_file, counts.reused_bytes, counts.fetched_bytes, counts.requested_bytes
        )

    digests, counts = reader.link_entries(links, report_progress=report_progress)
    job.record.transfer = msgspec.structs.asdict(counts)
    return digests


def fetch_outputs(job: Job, reader: WeightReader, links: Links) -> None:
    """As `fetch_links`, with the links as outputs of the job."""
    job.reserve(dict.fromkeys(links))
    set_aside_replacements(job, links)
    for path, digest in fetch_links(job, reader, links).items():
        job.add_output(path, digest.sha256)
        job.record.link_digests[job.results.get_name(path)] = digest.xxh3


def set_aside_replacements(job: Job, paths: Iterable[Path]) -> None:
    """Links are read-only. A writable file with other content is one that the user put there."""
    for path in paths:
        is_writable = path.exists() and path.stat().st_mode & stat.S_IWUSR
        if (
            is_writable
            and not job.results.is_internal(path)
            and not job.registry.has_known_digest(path)
        ):
            directory, _, name = job.results.get_name(path).partition("/")
            backup = job.results.root / f"{directory}.modified" / job.graph.invocation.token / name
            backup.parent.mkdir(parents=True, exist_ok=True)
            path.rename(backup)
            log.warning(
                "%s was modified after hotslice wrote it, and was moved to %s", path, backup
            )


def restore_links(
    job: Job, writer: JobId, reader: WeightReader, links: Links, *, refetch: bool = False
) -> bool:
    """Check the files of the job `writer` before they are read, and fetch damaged ones again.

    With `refetch`, all of them are fetched again. Returns whether other bytes arrived this time.
    """
    record = job.read_record(writer)
    names = {path: job.results.get_name(path) for path in links}
    known = {
        path: EntryDigest(record.outputs[name], record.link_digests[name])
        for path, name in names.items()
        if name in record.outputs
    }
    digests = reader.link_entries(links, known=known, refresh=refetch).digests
    for path, digest in digests.items():
        if not job.registry.has_digest(path, digest.sha256, rehash=False):
            job.registry.confirm(path, digest.sha256)
        record.outputs[names[path]], record.link_digests[names[path]] = digest
    is_changed = any(digest != known.get(path) for path, digest in digests.items())
    if is_changed:
        job.amend_record(writer, record)
    return is_changed
