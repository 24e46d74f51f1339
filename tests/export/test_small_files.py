"""Every small file is copied, or named with the reason for leaving it out."""

import msgspec
import pytest
from huggingface_hub import constants

from hotslice.checkpoint.index import read_index
from hotslice.errors import HotsliceError
from hotslice.export.small_files import select_small_files
from hotslice.storage.location import parse_location
from hotslice.storage.opening import open_source
from hotslice.storage.source import join_chunks
from testbed import faults
from testbed.hub import LoopbackHub
from tests.storage.download_fixture import REPO, SHARDS
from tests.storage.download_fixture import download_fixture as download_fixture

COPIED = (
    *("tokenizer.json", "tokenization_kimi.py", "encoding/encode.py"),
    *("additional_chat_templates/tools.jinja", "audio_tokenizer/vocab.json"),
)
OMITTED = (
    *("pytorch_model.bin", "old.safetensors", "figures/loss.png", "train.log"),
    *("config.json:Zone.Identifier", "checkpoint-9/config.json", "checkpoint-9/modeling.py"),
)


def publish_files(download_fixture, names):
    for name in names:
        (download_fixture.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (download_fixture.directory / name).write_text(f"The content of {name}")
    download_fixture.hub.publish(REPO, download_fixture.directory)


def load_index(location):
    with open_source(parse_location(location)) as source:
        return read_index(source)


def copy_files(index):
    selected = select_small_files(index, index.listing, SHARDS)
    with open_source(index.location) as source:
        contents = {f.name: join_chunks(source.stream_range(f, 0, f.size)) for f in selected.files}
    assert contents == {name: f"The content of {name}".encode() for name in contents}
    return set(contents), set(selected.omissions)


@pytest.mark.parametrize("is_local", [True, False])
def test_every_file_is_copied_or_named(download_fixture, is_local):
    publish_files(download_fixture, [*COPIED, *OMITTED, "venv/lib/a.py", ".env", ".git/a/b"])
    index = load_index(download_fixture.directory if is_local else REPO)
    assert copy_files(index) == ({*COPIED}, {*OMITTED, "venv/lib/"})


def test_the_listing_is_trusted_by_the_same_certificates(download_fixture, monkeypatch):
    with LoopbackHub({}, tls=True) as hub:
        publish_files(download_fixture, COPIED)
        hub.publish(REPO, download_fixture.directory)
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(hub.certificate))
        assert copy_files(load_index(REPO)) == ({*COPIED}, set())


def test_selecting_needs_no_network(download_fixture, monkeypatch):
    publish_files(download_fixture, COPIED)
    index = load_index(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert {file.name for file in select_small_files(index, index.listing, SHARDS).files} == {
        *COPIED
    }


def test_a_404_for_a_listed_file_is_retried_and_then_an_error(download_fixture):
    publish_files(download_fixture, COPIED)
    index = load_index(REPO)
    download_fixture.inject_fault(faults.first(3, faults.status(404), file="tokenizer.json"))
    assert copy_files(index)[0] == {*COPIED}
    download_fixture.inject_fault(faults.always(faults.status(404), file="tokenizer.json"))
    with pytest.raises(HotsliceError, match=r"tokenizer\.json.*404"):
        copy_files(index)


@pytest.mark.parametrize(
    "fault", [faults.whole_file, faults.combined(faults.whole_file, faults.chunked)]
)
def test_a_server_with_no_listing_may_ignore_ranges_on_small_files(download_fixture, fault):
    publish_files(download_fixture, COPIED)
    index = load_index(download_fixture.hub.get_directory_url(REPO))
    download_fixture.inject_fault(faults.always(fault))
    assert copy_files(index) == ({"tokenizer.json"}, {"any other file"})


def test_a_link_to_an_outside_file_is_not_copied(download_fixture, tmp_path):
    (tmp_path / "secret").write_text("hf_token")
    (download_fixture.directory / "NOTICE").symlink_to("../secret")
    index = load_index(download_fixture.directory)
    assert copy_files(index) == (set(), {"NOTICE"})
    (download_fixture.directory / "tokenizer.json").symlink_to("../secret")
    with pytest.raises(HotsliceError, match=r"tokenizer\.json.*incomplete.*symbolic link"):
        copy_files(index)


def test_a_config_that_the_index_missed_is_an_error(download_fixture):
    (download_fixture.directory / "hf_quant_config.json").write_text('{"quantization": {}}')
    download_fixture.hub.publish(REPO, download_fixture.directory)
    index = msgspec.structs.replace(load_index(REPO), hf_quant_config={}, listing=None)
    with pytest.raises(HotsliceError, match=r"hf_quant_config\.json.*--forcerun index"):
        copy_files(index)


def test_a_large_unrelated_directory_is_one_omission(download_fixture):
    (download_fixture.directory / "data").mkdir()
    for number in range(1001):
        (download_fixture.directory / "data" / f"{number}.py").touch()
    assert copy_files(load_index(download_fixture.directory)) == (set(), {"data/"})
