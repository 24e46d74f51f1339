"""Local directories: detecting changes, and which symbolic links are followed."""

import os

import pytest

from hotslice.errors import HotsliceError
from hotslice.storage.directory import fingerprint_directory
from hotslice.storage.location import parse_location
from hotslice.storage.opening import open_source
from hotslice.storage.source import RemoteFile, join_chunks

NAME = "model.safetensors"


def write_file(path, content=b"weights"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    os.utime(path, ns=(1, 1))
    return path


def link_file(directory, target, name=NAME):
    directory.mkdir(exist_ok=True)
    (directory / name).symlink_to(target)
    return open_source(parse_location(directory))


def test_new_content_with_the_same_size_and_modification_time_is_detected(tmp_path):
    path, source = write_file(tmp_path / NAME), open_source(parse_location(tmp_path))
    file, fingerprint = source.stat_file(NAME), fingerprint_directory(tmp_path)
    change_time = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == change_time:  # The clock of the file system may be coarse.
        write_file(path, b"WEIGHTS")
    assert fingerprint_directory(tmp_path) != fingerprint
    assert source.stat_file(NAME).stamp != file.stamp
    with pytest.raises(HotsliceError, match="has changed"):
        join_chunks(source.stream_range(file, 0, 7))


def test_a_stamp_of_the_first_release_is_accepted(tmp_path):
    write_file(tmp_path / NAME)
    source = open_source(parse_location(tmp_path))
    assert join_chunks(source.stream_range(RemoteFile(NAME, 7, "1"), 0, 7)) == b"weights"
    with pytest.raises(HotsliceError, match="has changed"):
        join_chunks(source.stream_range(RemoteFile(NAME, 7, "2"), 0, 7))


def test_a_name_that_is_not_utf_8_is_escaped(tmp_path):
    write_file(tmp_path / os.fsdecode(b"caf\xe9.txt"))
    assert list(fingerprint_directory(tmp_path, ["*"])) == ["caf\\xe9.txt"]
    assert list(open_source(parse_location(tmp_path)).list_files().skipped) == ["caf\\xe9.txt"]


@pytest.mark.parametrize(
    "target",
    [
        "model/weights/a.safetensors",
        "model/.git/annex/objects/a",
        "hub/models--org--model/blobs/a",
        f"hub/blobs/ab/{'ab' * 32}",
    ],
)
def test_a_link_to_the_checkpoints_own_file_is_followed(tmp_path, target):
    assert link_file(tmp_path / "model", write_file(tmp_path / target)).read_file(NAME, 9)


@pytest.mark.parametrize("target", ["token", f"other/{NAME}", "model/.git/config", "blobs/key"])
def test_a_link_to_any_other_file_is_refused(tmp_path, target):
    source = link_file(tmp_path / "model", write_file(tmp_path / target))
    for read in (source.read_file, source.read_start):
        with pytest.raises(HotsliceError, match="symbolic link"):
            read(NAME, 9)
    assert not source.list_files().files


def test_a_link_to_an_outside_directory_is_refused(tmp_path):
    source = link_file(tmp_path / "model", write_file(tmp_path / "home/key.py").parent, "code")
    assert not source.list_files().files
    with pytest.raises(HotsliceError, match="symbolic link"):
        source.read_file("code/key.py", 9)


def test_an_overlay_reaches_only_the_files_of_a_checkpoint(tmp_path):
    marker = tmp_path / "overlay" / ".hotslice-overlay"
    source = link_file(marker.parent, write_file(tmp_path / "model" / NAME))
    link_file(marker.parent, write_file(tmp_path / "home" / "token"), "token")
    marker.write_text(str(tmp_path / "model"))
    assert list(source.list_files().files) == [NAME]
    marker.write_text(str(tmp_path / "home"))
    assert not source.list_files().files
