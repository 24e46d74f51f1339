"""Which files hold the weights, and that none is lost to a server's fault."""

import json
import random
import resource
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from hotslice.checkpoint.index import get_weight_map, read_index
from hotslice.errors import HotsliceError
from hotslice.storage.json_text import check_json_depth
from hotslice.storage.location import parse_location
from hotslice.storage.opening import open_source
from testbed import faults
from tests.checkpoint.test_index import read_metadata
from tests.storage.download_fixture import REPO
from tests.storage.download_fixture import download_fixture as download_fixture

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
MISTRAL = "consolidated-00001-of-00001.safetensors"

# The files, as tensor names or JSON, and the expected shard of each tensor.
LAYOUTS = {
    "single file beside older shards": (
        {SINGLE: "a", FIRST: "a", INDEX: {"weight_map": {"a": FIRST}}},
        {"a": SINGLE},
    ),
    "index that names the single file": (
        {SINGLE: "a", FIRST: "b", INDEX: {"weight_map": {"a": SINGLE, "b": FIRST}}},
        {"a": SINGLE, "b": FIRST},
    ),
    "unindexed tensor": (
        {FIRST: "ab", SECOND: "c", INDEX: {"weight_map": {"a": FIRST}}},
        {"a": FIRST, "b": FIRST},
    ),
    "unindexed MTP layer": (
        {FIRST: "a", "mtp.safetensors": "ab", INDEX: {"weight_map": {"a": FIRST}}},
        {"a": FIRST, "b": "mtp.safetensors"},
    ),
    "file named by the config": (
        {SINGLE: "a", FIRST: "a", "config.json": {"transformers_weights": FIRST}},
        {"a": FIRST},
    ),
    "Mistral": (
        {MISTRAL: "a", "consolidated.safetensors.index.json": {"weight_map": {"a": MISTRAL}}},
        {"a": MISTRAL},
    ),
    "Mistral's single file": ({"consolidated.safetensors": "a"}, {"a": "consolidated.safetensors"}),
    "no index": (
        {FIRST: "a", SECOND: "b", MISTRAL: "a", "adapter_model.safetensors": "c"},
        {"a": FIRST, "b": SECOND},
    ),
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            (directory / name).write_text(json.dumps(content))
        else:
            save_file({tensor: np.zeros(1) for tensor in content}, directory / name)
    return directory


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_read_at_every_location(download_fixture, tmp_path, layout):
    files, expected = LAYOUTS[layout]
    directory = write_files(tmp_path / "layout", files)
    download_fixture.hub.publish(REPO, directory)
    url = [] if layout == "no index" else [download_fixture.hub.get_directory_url(REPO)]
    for location in (directory, REPO, *url):
        assert get_weight_map(*read_metadata(location)) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({SECOND: "a"}, "only 1 of the 2 shards"),
        ({"x.safetensors": "a", "y.safetensors": "a"}, "both 'x.safetensors' and 'y.safetensors'"),
        ({"model.gguf": {}}, "GGUF"),
        ({f"fp8/{SINGLE}": "a"}, "subdirectory.*'fp8'"),
        ({"config.json": {"transformers_weights": "../x.safetensors"}}, "Do not trust"),
    ],
)
def test_an_incomplete_or_ambiguous_layout_is_refused(tmp_path, files, message):
    with pytest.raises(HotsliceError, match=message):
        read_metadata(write_files(tmp_path, files))


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json", INDEX, "a.safetensors"])
def test_a_404_for_a_listed_file_is_retried_and_then_an_error(download_fixture, name):
    write_files(download_fixture.directory, {"hf_quant_config.json": {"quantization": {}}})
    location = f"{REPO}@{download_fixture.hub.publish(REPO, download_fixture.directory)}"
    expected = read_metadata(location)
    download_fixture.inject_fault(faults.first(3, faults.status(404), file=name))
    assert read_metadata(location) == expected
    download_fixture.inject_fault(faults.always(faults.status(404), file=name))
    with pytest.raises(HotsliceError, match=f"{name}.*404"):
        read_metadata(location)


def test_one_404_from_a_server_with_no_listing_loses_no_config(download_fixture):
    download_fixture.inject_fault(faults.first(1, faults.status(404), file="config.json"))
    with open_source(parse_location(download_fixture.hub.get_directory_url(REPO))) as source:
        assert read_index(source).config == {"model_type": "test"}


@pytest.mark.parametrize("depth", [60, 64, 65, 70])
def test_brackets_in_strings_do_not_count_as_nesting(depth):
    generator = random.Random(depth)
    for _ in range(50):
        value = 0
        for _ in range(depth):
            text = "".join(generator.choices('[]{}"\\', k=generator.randrange(5)))
            value = generator.choice([{text: value}, [text, value, text]])
        if depth <= 64:
            check_json_depth(json.dumps(value).encode())
        else:
            with pytest.raises(ValueError, match="nested over 64"):
                check_json_depth(json.dumps(value).encode())


@pytest.mark.parametrize("name", ["config.json", INDEX, SINGLE])
def test_deep_nesting_is_refused_under_the_largest_stack_limit(tmp_path, name):
    text = b'{"metadata":' + b"[" * 16_000_000
    (tmp_path / name).write_bytes(len(text).to_bytes(8, "little") * (name == SINGLE) + text)
    code = (
        "from hotslice.checkpoint.index import read_index\n"
        "from hotslice.storage.opening import Location, open_source\n"
        "read_index(open_source(Location('folder', '.')))"
    )
    limit = resource.getrlimit(resource.RLIMIT_STACK)[1]
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_STACK, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert "nested over 64 deep" in result.stderr.splitlines()[-1]
