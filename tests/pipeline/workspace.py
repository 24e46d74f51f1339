"""A small checkpoint on the loopback Hub, and what its results must hold."""

import hashlib
import json
import os

import numpy as np

from hotslice.pipeline.integrity import check_results_directory
from testbed.checkpoints import list_expert_tensors, read_raw, write_glm_pair
from testbed.stages import run_target

EXPERT_COUNT = 8
FIRST, SECOND = {1: [0, 1, 2, 3], 2: [0, 1, 2, 3]}, {1: [0, 1, 2, 3], 2: [4, 5, 6, 7]}


class Workspace:
    def __init__(self, directory, hub):
        self.directory, self.hub = directory, hub
        self.source, self.reference = write_glm_pair(directory / "hub", model_type="synthetic")
        (self.source / "README.md").write_text("The model card.")
        (self.source / "tokenizer.json").write_text("{}")
        hub.publish("org/source", self.source)
        hub.publish("org/reference", self.reference)
        self.results, self.kept = directory / "results", FIRST
        self.config = {"source": "org/source", "reference": "org/reference", "part_size": 1}

    @property
    def model(self):
        return self.results / "pruned"

    def build_config(self):
        path = self.directory / "hot.json"
        path.write_text(json.dumps(self.kept))
        return {"results": self.results, "assignment": path, **self.config}

    def run(self, target="pruned", **options):
        return run_target(target, **self.build_config(), **options)

    def find_faults(self):
        return {n: state for n, state in check_results_directory(self.results).items() if state}

    def assert_experts(self):
        names = list_expert_tensors(self.source, self.kept)
        expected = {n: tensor for n, tensor in read_raw(self.source).items() if n in names}
        assert read_raw(self.results / "experts") == expected
        assert_checksums(self.results)

    def assert_model(self, kept=None):
        tensors = {name: tensor["data"] for name, tensor in read_raw(self.model).items()}
        assert tensors == prune_bytes(self.source, kept or self.kept)
        config = json.loads((self.model / "config.json").read_text())
        assert config["n_routed_experts"] == len((kept or self.kept)[1])
        assert (self.model / "tokenizer.json").read_text() == "{}"
        assert_checksums(self.model, skipped={"README.md"})


def prune_bytes(source, kept):
    """The bytes of each tensor of the pruned model, worked out from the source's."""
    expected = {}
    for name, tensor in read_raw(source).items():
        words = name.split(".")
        ids = kept.get(int(words[2])) if words[1] == "layers" else None
        if ".mlp.gate." in name:
            rows = np.frombuffer(tensor["data"], np.uint8).reshape(tensor["shape"][0], -1)
            expected[name] = rows[ids].tobytes()
        elif ".mlp.experts." not in name:
            expected[name] = tensor["data"]
        elif int(words[5]) in ids:
            words[5] = str(ids.index(int(words[5])))
            expected[".".join(words)] = tensor["data"]
    return expected


def assert_checksums(directory, skipped=()):
    for digest, name in map(str.split, (directory / "SHA256SUMS").read_text().splitlines()):
        if name not in skipped:
            assert hashlib.sha256((directory / name).read_bytes()).hexdigest() == digest, name


def flip_byte(path, offset=-1):
    """In place, with the size, the mode and the modification time as they were."""
    stat = path.stat()
    path.chmod(0o644)
    with path.open("r+b") as file:
        content = file.read()
        file.seek(offset % len(content))
        file.write(bytes([content[offset % len(content)] ^ 0x40]))
    path.chmod(stat.st_mode)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def set_times(directory, get_time):
    for path in sorted(directory.rglob("*")):
        os.utime(path, (get_time(path),) * 2)
