import json
import multiprocessing
import os
import resource
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait

import pytest
from safetensors import deserialize

from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.checkpoint.weight import TensorInfo
from hotslice.errors import HotsliceError, format_error
from hotslice.storage.partial_file import PartialFile
from hotslice.storage.regions import Coalescing
from hotslice.storage.semaphore import ConnectionSemaphore
from testbed import faults
from testbed.faults import always
from testbed.polling import wait_until
from tests.storage.download_fixture import SHARDS


def test_overlapping_and_empty_tensors_are_written_to_every_entry_that_has_them(download_fixture):
    download_fixture.publish(count=2, size=600_000)
    files = download_fixture.plan().entries[0].files
    shard = (download_fixture.directory / SHARDS[0]).read_bytes()
    range_sets = [
        {"x": (10, 700_000), "y": (900_000, 5)},
        {"x": (500_000, 300_000), "empty": (7, 0)},
        {"empty": (9, 0)},
    ]
    entries = [
        StoreEntry(
            download_fixture.location,
            files,
            {
                name: TensorInfo("U8", (n,), SHARDS[0], start, n)
                for name, (start, n) in ranges.items()
            },
        )
        for ranges in range_sets
    ]
    paths = [download_fixture.results / entry.key for entry in entries]
    with download_fixture.open_reader(coalescing=Coalescing(1 << 20, 1)) as reader:
        reader.link_entries(dict(zip(paths, entries, strict=True)))
    for ranges, path in zip(range_sets, paths, strict=True):
        assert {name: tensor["data"] for name, tensor in deserialize(path.read_bytes())} == {
            name: shard[start : start + n] for name, (start, n) in ranges.items()
        }


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path: os.truncate(path, 100),
        lambda path: path.with_suffix(".digests").unlink(),
        lambda path: path.with_suffix(".digests").write_bytes(b"\xff"),
    ],
)
def test_a_damaged_entry_alone_is_fetched_again(download_fixture, damage):
    download_fixture.plan().download()
    path = download_fixture.store.get_path(download_fixture.entries[3].key)
    path.chmod(0o644)
    damage(path)
    download_fixture.hub.reset()
    assert download_fixture.download() == download_fixture.expected
    assert len(download_fixture.cdn) == 1


def test_two_writers_need_no_lock(download_fixture):
    download_fixture.plan().hub.connection_rate = 2e6
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(download_fixture.download, (3, 4))) == [download_fixture.expected] * 2
    assert len(download_fixture.cdn) > len(download_fixture.expected)
    assert not download_fixture.partial_files


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_writer_costs_only_what_was_unfinished(download_fixture):
    download_fixture.plan().inject_fault(always(faults.stall(), after=5, origin="cdn"))
    child = multiprocessing.get_context("fork").Process(target=download_fixture.download, args=(1,))
    child.start()
    try:
        # The fifth entry is hashed and committed while the sixth request runs.
        wait_until(lambda: len(list(download_fixture.store.iter_keys())) == 5)
        wait_until(lambda: len(download_fixture.cdn) == 6 and download_fixture.partial_files)
    finally:
        child.kill()
        child.join()
    download_fixture.store.remove_abandoned_files()
    assert not download_fixture.partial_files
    download_fixture.inject_fault(None)
    assert download_fixture.download() == download_fixture.expected
    assert len(download_fixture.cdn) == len(download_fixture.expected) - 5


def test_a_full_disk_fails_without_a_retry_and_can_be_resumed(download_fixture):
    download_fixture.publish(count=4, size=200_000)
    entries = download_fixture.plan().entries
    download_fixture.entries = entries[:2]
    download_fixture.download()
    download_fixture.entries = entries[:3]
    download_fixture.hub.reset()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError) as error:
            download_fixture.download(1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"The disk is full ({download_fixture.store.root}" in format_error(error.value)
    assert len(download_fixture.cdn) == 1
    assert not download_fixture.partial_files
    download_fixture.entries = entries
    assert download_fixture.download() == download_fixture.expected
    assert len(download_fixture.cdn) == 3


@pytest.mark.parametrize("stall", [faults.stall(), faults.stall(None)])
def test_a_permanent_error_closes_the_other_connections(download_fixture, monkeypatch, stall):
    monkeypatch.setattr("hotslice.storage.client.TIMEOUT", 60)
    monkeypatch.setattr("hotslice.storage.watchdog.WINDOW", 60)
    responses = iter([stall, stall, stall, faults.status(402)])
    download_fixture.plan().inject_fault(
        lambda request: next(responses, stall) if request.origin == "cdn" else None
    )
    before = set(threading.enumerate())
    with pytest.raises(HotsliceError, match="egress"):
        download_fixture.download(4)
    fetchers = [t for t in set(threading.enumerate()) - before if t.name.startswith("hotslice")]
    wait_until(lambda: not any(thread.is_alive() for thread in fetchers))
    assert not download_fixture.partial_files


def test_closing_ends_work_that_has_not_begun(download_fixture, tmp_path):
    holder = ConnectionSemaphore(tmp_path, 1, 1)
    holder.acquire()
    with download_fixture.plan().open_reader(
        2, semaphore=ConnectionSemaphore(tmp_path, 1, 1)
    ) as reader:
        futures = reader.request_tensor_sets([entry.tensors for entry in download_fixture.entries])
    holder.lower_limit(0)
    assert not wait(futures, 0).not_done
    assert all(isinstance(future.exception(), CancelledError) for future in futures)


def test_a_removed_partial_file_fails_and_does_not_come_back_with_holes(tmp_path):
    partial_file = PartialFile(tmp_path / "partial", b"", 4, json.dumps)
    partial_file.write(memoryview(b"ab"), 0)
    partial_file.path.unlink()
    with pytest.raises(FileNotFoundError):
        partial_file.write(memoryview(b"cd"), 2)
    assert not partial_file.path.exists()


def test_a_job_waits_for_the_slot_of_another(tmp_path):
    one, other = ConnectionSemaphore(tmp_path, 1, 1), ConnectionSemaphore(tmp_path, 1, 1)
    one.acquire()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(other.acquire)
        blocked = wait([waiting], 0.1).not_done
        one.lower_limit(0)
        waiting.result(8)
    other.lower_limit(0)
    assert blocked


def test_the_first_job_takes_its_whole_share_at_once(tmp_path):
    first, second = ConnectionSemaphore(tmp_path, 4, 3), ConnectionSemaphore(tmp_path, 4, 3)
    first.acquire()
    second.acquire()
    with ThreadPoolExecutor(2) as pool:
        waiting = pool.submit(second.acquire)
        blocked = wait([waiting], 0.1).not_done
        pool.submit(first.acquire).result(8)
        first.lower_limit(0)
        waiting.result(8)
    second.lower_limit(0)
    assert blocked


def test_a_job_frees_the_slots_that_its_last_requests_do_not_need(download_fixture, tmp_path):
    download_fixture.plan().inject_fault(faults.first(1, faults.stall(), origin="cdn"))
    ours, theirs = ConnectionSemaphore(tmp_path, 4, 4), ConnectionSemaphore(tmp_path, 4, 4)
    with download_fixture.open_reader(4, semaphore=ours) as reader:
        futures = reader.request_tensor_sets([entry.tensors for entry in download_fixture.entries])
        wait_until(lambda: sum(not future.done() for future in futures) == 1)
        with ThreadPoolExecutor(4) as pool:
            acquisitions = [pool.submit(theirs.acquire) for _ in range(4)]
            wait_until(lambda: sum(acquisition.done() for acquisition in acquisitions) >= 3)
            waiting = wait(acquisitions, 0.1).not_done
            theirs.lower_limit(0)
    assert len(waiting) == 1


def test_a_job_takes_no_more_slots_than_it_has_requests(download_fixture, tmp_path):
    download_fixture.plan().inject_fault(always(faults.stall(), origin="cdn"))
    ours, theirs = ConnectionSemaphore(tmp_path, 2, 2), ConnectionSemaphore(tmp_path, 2, 1)
    with download_fixture.open_reader(2, semaphore=ours) as reader:
        reader.request_tensors(download_fixture.entries[0].tensors)
        wait_until(lambda: download_fixture.cdn)
        with ThreadPoolExecutor(1) as pool:
            acquired = wait([pool.submit(theirs.acquire)], 3).done
            theirs.lower_limit(0)
    assert acquired
