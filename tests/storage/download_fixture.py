"""A small checkpoint on the loopback Hub, and this process pointed at it."""

import json
import socket

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from hotslice.checkpoint.index import INDEX_FILE, read_headers, read_index
from hotslice.checkpoint.layout import build_tensor_table
from hotslice.checkpoint.store_entry import StoreEntry
from hotslice.checkpoint.weight_reader import WeightReader
from hotslice.storage import retry
from hotslice.storage.location import parse_location
from hotslice.storage.opening import open_source
from hotslice.storage.regions import Coalescing
from hotslice.storage.store import Store
from testbed.hub import LoopbackHub

REPO = "org/model"
SHARDS = ("a.safetensors", "b.safetensors")


def write_checkpoint(directory, count=12, size=40_000, seed=0):
    """Shards that hold `count` tensors each. Returns their bytes by name."""
    directory.mkdir(exist_ok=True)
    random, contents, weight_map = np.random.default_rng(seed), {}, {}
    for shard in SHARDS:
        names = [f"{shard[0]}.{number:03}" for number in range(count)]
        tensors = {name: random.integers(256, size=size, dtype=np.uint8) for name in names}
        save_file(tensors, directory / shard)
        contents |= {name: tensor.tobytes() for name, tensor in tensors.items()}
        weight_map |= dict.fromkeys(names, shard)
    (directory / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    (directory / "config.json").write_text('{"model_type": "test"}')
    return contents


class DownloadFixture:
    """Every other tensor is requested, so that each takes a request."""

    def __init__(self, hub, directory):
        self.hub, self.directory, self.store = hub, directory / "model", Store(directory / "store")
        self.results = directory / "results"
        self.publish()

    def publish(self, **shape):
        self.contents = write_checkpoint(self.directory, **shape)
        self.expected = dict(list(self.contents.items())[::2])
        self.hub.publish(REPO, self.directory)

    def plan(self, address=REPO):
        with open_source(parse_location(address)) as source:
            index = read_index(source)
            headers = read_headers(source, index, 2)
        self.location, self.tensors = index.location, build_tensor_table(index, headers)
        self.files = {shard: header.get_file(shard) for shard, header in headers.items()}
        self.entries = [
            StoreEntry(self.location, self.files, {name: self.tensors[name]})
            for name in self.expected
        ]
        return self

    def open_reader(self, connections=4, **options):
        options.setdefault("coalescing", Coalescing(0, 0))
        return WeightReader(
            self.location, self.files, self.store, connections=connections, **options
        )

    @property
    def links(self):
        return {self.results / entry.key: entry for entry in self.entries}

    def download(self, connections=4):
        """Fetch what the store lacks, as a job does, and read it all back with safetensors."""
        with self.open_reader(connections) as reader:
            reader.link_entries(self.links)
        files = [load_file(self.results / entry.key) for entry in self.entries]
        return {name: tensor.tobytes() for file in files for name, tensor in file.items()}

    def inject_fault(self, rule):
        self.hub.reset()
        self.hub.fault = rule

    @property
    def cdn(self):
        return self.hub.log.where(origin="cdn")

    @property
    def partial_files(self):
        return list(self.store.root.glob("drafts/*"))


def _download_fixture(tmp_path, monkeypatch, **settings):
    with LoopbackHub(**settings) as hub:
        for name, value in hub.env.items():
            monkeypatch.setenv(name, value)
        # huggingface_hub read the environment when it was imported.
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0)
        monkeypatch.setattr(retry, "FIRST_WAIT", 0.002)
        monkeypatch.setattr(retry, "LONGEST_WAIT", 0.004)
        yield DownloadFixture(hub, tmp_path)


@pytest.fixture
def download_fixture(tmp_path, monkeypatch):
    yield from _download_fixture(tmp_path, monkeypatch)


@pytest.fixture
def tls_download_fixture(tmp_path, monkeypatch):
    yield from _download_fixture(tmp_path, monkeypatch, tls=True)


@pytest.fixture
def dead_url():
    """A port of our own that refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"
