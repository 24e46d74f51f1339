"""A weight that fails is fetched once more, because a reply can be corrupted in transit."""

import json
from dataclasses import replace

import numpy as np
import pytest

from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.errors import HotsliceError
from hotslice.files import read_sha256sums
from hotslice.storage.location import parse_location
from hotslice.verify.audit import samples
from testbed import faults
from testbed.checkpoints import edit_tensor, write_glm_pair
from testbed.messages import Span
from testbed.stages import run_target

ROUTER, HEAD = "model.layers.2.mlp.gate.weight", "lm_head.weight"
EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


class CorruptOnce:
    """Inverts the tensor `name` of `directory` the first time that it is served."""

    def __init__(self, directory, name):
        metadata = CheckpointMetadata(*read_index_and_headers(parse_location(str(directory))))
        self.directory, self.tensor, self.served_bytes = directory, metadata.tensors[name], 0

    def __call__(self, _, reply):
        tensor, body = self.tensor, reply.body
        if not (isinstance(body, Span) and body.path.samefile(self.directory / tensor.shard)):
            return reply
        start = tensor.start - body.start
        is_header = body.start == 0
        if is_header or start >= body.length or start + tensor.length <= 0:
            return reply
        data = np.frombuffer(body.read(), np.uint8).copy()
        overlap = data[max(start, 0) : start + tensor.length]
        overlap ^= 0x80 * (self.served_bytes < tensor.length)
        self.served_bytes += len(overlap)
        return replace(reply, body=data.tobytes())


@pytest.fixture
def pair(tmp_path):
    return write_glm_pair(tmp_path, model_type="synthetic")


@pytest.fixture
def config(pair, tmp_path, serve):
    (tmp_path / "hot.json").write_text(json.dumps({"1": [6, 1, 4, 3], "2": [0, 2, 5, 7]}))
    sides = {"source": serve(pair.source), "reference": pair.reference}
    return sides | {"assignment": tmp_path / "hot.json", "results": tmp_path / "r"}


def read_shard_digests(model):
    digests = read_sha256sums(model / "SHA256SUMS")
    return {name: digest for name, digest in digests.items() if name.endswith(".safetensors")}


@pytest.mark.parametrize(
    ("target", "name", "options"),
    [
        ("pruned", ROUTER, {}),
        ("pruned", HEAD, {"pruned": {"keep_experts": False}}),
        ("export", EXPERT, {"export": {"dtype": "bfloat16"}}),
    ],
)
def test_the_same_command_corrects_a_model(target, name, options, pair, config, hub, tmp_path):
    config |= options
    directory = "pruned" if target == "pruned" else "exported"
    clean = run_target(target, **config | {"source": pair.source, "results": tmp_path / "clean"})
    hub.fault = faults.always(fault := CorruptOnce(pair.source, name))
    results = run_target(target, **config)
    assert fault.served_bytes == 2 * fault.tensor.length
    assert read_shard_digests(results.root / directory) == read_shard_digests(
        clean.root / directory
    )
    hub.reset()
    run_target(target, **config)
    assert len(hub.log) == 0


def test_a_published_model_is_corrected_once_there_is_a_reference(pair, config, hub, tmp_path):
    clean = run_target("pruned", **config | {"source": pair.source, "results": tmp_path / "clean"})
    hub.fault = faults.always(CorruptOnce(pair.source, HEAD))
    results = run_target("pruned", **config | {"reference": None})
    assert read_shard_digests(results.pruned) != read_shard_digests(clean.pruned)

    hub.fault = faults.always(faults.status(402))
    with pytest.raises(HotsliceError, match="failed for 1 of the weights"):
        run_target("pruned", **config)
    hub.reset()
    hub.fault = None
    run_target("pruned", **config)
    assert read_shard_digests(results.pruned) == read_shard_digests(clean.pruned)


def test_a_bad_source_still_fails(pair, tmp_path, serve):
    edit_tensor(pair.source, HEAD, lambda data: data ^ 0x80)
    with pytest.raises(HotsliceError, match="failed for 1 of the weights"):
        run_target(
            "export",
            source=serve(pair.source),
            reference=pair.reference,
            results=tmp_path / "r",
            export={"dtype": "bfloat16"},
        )


def test_a_streamed_sample_is_fetched_again(pair, audit, hub, serve, monkeypatch):
    monkeypatch.setattr(samples.SideSample, "is_streamed", True)
    source = serve(pair.source)
    hub.fault = faults.always(fault := CorruptOnce(pair.source, HEAD))
    assert audit(source, pair.reference)[HEAD].status == "pass"
    assert fault.served_bytes == 2 * fault.tensor.length


def test_routers_are_fetched_again_before_they_are_unmatched(pair, config, audit, hub):
    pruned = run_target("pruned", **config | {"source": pair.source}).pruned
    hub.fault = faults.always(fault := CorruptOnce(pair.source, ROUTER))
    assert audit(pruned, config["source"])[ROUTER].status == "pass"
    assert fault.served_bytes == 2 * fault.tensor.length
