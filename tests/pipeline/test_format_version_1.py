"""Results, stores and a `Checkpoint` cache that commit 09fe7fd wrote.

The archive has two synthetic checkpoints under `hub/`, the results of the `pruned` target with
`keep_experts` true (`kept/`) and false (`released/`), and a cache. It omits logs and report.html.
"""

import hashlib
import json
import tarfile
from pathlib import Path

import pytest
import torch

from hotslice import Checkpoint
from hotslice.errors import HotsliceError
from hotslice.pipeline.integrity import check_results_directory
from testbed.checkpoints import read_raw, read_tensors
from testbed.stages import run_target
from tests.pipeline.workspace import assert_checksums, prune_bytes

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "format-version-1.tar.xz"
KEPT = {1: [0, 3], 2: [1, 2]}
CONFIGS = {"kept": {"reference": "org/reference"}, "released": {"pruned": {"keep_experts": False}}}


@pytest.fixture
def stored(tmp_path, hub):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    assert hub.publish("org/source", tmp_path / "hub/source") == (tmp_path / "commit").read_text()
    hub.publish("org/reference", tmp_path / "hub/reference")
    # The branch has moved on since; the pinned commit must still be used.
    hub.publish("org/source", tmp_path / "hub/reference")
    (tmp_path / "hot.json").write_text(json.dumps(KEPT))
    return tmp_path


def rerun(stored, name):
    config = {"source": "org/source", "assignment": stored / "hot.json", "part_size": 1}
    return run_target("pruned", results=stored / name / "results", **config, **CONFIGS[name])


@pytest.mark.parametrize("name", CONFIGS)
def test_results_open_whole_and_no_weight_is_fetched_again(stored, hub, name):
    results = stored / name / "results"
    assert set(check_results_directory(results).values()) == {None}
    checksums = json.loads((results / "checksums.json").read_text())
    shards = {path.name: path.read_bytes() for path in results.glob("pruned/*.safetensors")}

    rerun(stored, name)
    # A released run kept only the router rows that it selected, so whole routers are read again.
    router_bytes = 2 * 4 * (32 * 2 + 4) if name == "released" else 0
    reference_rows = hub.log.where(origin="cdn", repo="org/reference")
    assert hub.log.where(origin="cdn", repo="org/source").bytes_served <= router_bytes
    assert not reference_rows or (results / "audit.tsv").exists()
    assert json.loads((results / "checksums.json").read_text()) == checksums
    assert {p.name: p.read_bytes() for p in results.glob("pruned/*.safetensors")} == shards
    assert {path.stat().st_nlink for path in results.glob("pruned/*")} == {1}
    tensors = {name: tensor["data"] for name, tensor in read_raw(results / "pruned").items()}
    assert tensors == prune_bytes(stored / "hub/source", KEPT)
    assert_checksums(results)
    assert_checksums(results / "pruned")


def test_an_audit_adds_to_the_report_of_the_experts(stored):
    results = stored / "kept/results"
    expected = json.loads((results / "report.json").read_text())
    run_target("audit", results=results, source="org/source", **CONFIGS["kept"])
    actual = json.loads((results / "report.json").read_text())
    assert actual.pop("audit")["verdict"] == "pass"
    assert actual == expected
    assert "Audit" in (results / "report.html").read_text()


def test_an_edit_made_before_the_upgrade_is_not_lost(stored):
    path = stored / "kept/results/pruned/config.json"
    path.write_text("mine")
    with pytest.raises(HotsliceError, match="was modified"):
        rerun(stored, "kept")
    assert path.read_text() == "mine"


def test_a_cache_opens_with_no_request(stored, hub):
    # The file's name is derived from the endpoint, whose port differs in each test.
    (metadata,) = stored.glob("cache/v1/checkpoints/*.json")
    name = hashlib.sha256(f"{hub.endpoint} org/source@main".encode()).hexdigest()
    metadata.rename(metadata.with_stem(name))
    checkpoint = Checkpoint("org/source", cache=stored / "cache")
    original = read_tensors(stored / "hub/reference")

    assert torch.equal(checkpoint.get_tensor("model.norm.weight"), original["model.norm.weight"])
    weight = checkpoint.get_expert(1, 2, "up").float().flatten()
    expected = original["model.layers.1.mlp.experts.2.up_proj.weight"].float().flatten()
    assert torch.cosine_similarity(weight, expected, dim=0) > 0.99
    assert not hub.log


def test_checkpoint_reads_the_experts_of_an_old_store(stored, hub):
    commit = (stored / "commit").read_text()
    checkpoint = Checkpoint(f"org/source@{commit}", cache=stored / "kept/results/store")
    hub.reset()
    local = Checkpoint(stored / "hub/source")
    assert torch.equal(checkpoint.get_expert(1, 3, "down"), local.get_expert(1, 3, "down"))
    assert not hub.log
