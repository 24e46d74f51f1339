"""Other tests trust the loopback Hub and the synthetic checkpoints, so these check them."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import requests
import torch

from benchmarks import todays_script
from hotslice import synthetic
from hotslice.demo import write_demo
from testbed import checkpoints, faults
from testbed.checkpoints import read_raw, read_tensors, sample_hot_experts, write_glm_pair
from testbed.hub import LoopbackHub
from testbed.process import serve_in_process

REPO = "org/model"
SHARD = "model-00001-of-00003.safetensors"
RANGE = {"Range": "bytes=100-1099"}
ORACLE = Path(__file__).parents[2] / "shared/oracles/modelopt_nvfp4"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_glm_pair(tmp_path_factory.mktemp("pair"))


@pytest.fixture(scope="module")
def content(pair):
    return (pair.source / SHARD).read_bytes()


@pytest.fixture
def hub(pair):
    with LoopbackHub({REPO: pair.source}) as hub:
        yield hub


@pytest.fixture
def http():
    with requests.Session() as session:
        session.trust_env = False
        yield session


def get_resolve_url(hub, file=SHARD, revision="main", repo=REPO):
    return f"{hub.endpoint}/{repo}/resolve/{revision}/{file}"


def read_files(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


def test_a_shard_is_served_by_range_from_a_second_origin(hub, http, content):
    head = http.head(get_resolve_url(hub))
    assert head.status_code == 302
    assert head.headers["X-Repo-Commit"] == hub.commit(REPO)
    assert head.headers["X-Linked-Size"] == str(len(content))
    for _ in range(3):
        response = http.get(head.headers["Location"], headers=RANGE)
        assert response.content == content[100:1100]
        assert response.headers["Content-Range"] == f"bytes 100-1099/{len(content)}"
    log = hub.log.where(repo=REPO)
    assert (log.bytes_served, log.resolves, log.connections) == (3000, 1, 2)
    assert log.peak_concurrency == 1


def test_a_signature_is_bound_to_its_range_and_expires(hub, http):
    signed = http.head(get_resolve_url(hub), headers=RANGE).headers["Location"]
    assert http.get(signed, headers=RANGE).status_code == 206
    assert http.get(signed, headers={"Range": "bytes=0-7"}).status_code == 403
    hub.expire_signatures()
    assert http.get(signed, headers=RANGE).status_code == 403
    hub.signature_lifetime = 0
    assert http.get(get_resolve_url(hub)).status_code == 403


def test_a_small_file_needs_the_query_of_its_redirect(hub, http, pair):
    hub.redirect_small_files = True
    response = http.get(get_resolve_url(hub, "config.json"))
    assert [step.status_code for step in response.history] == [307]
    assert response.content == (pair.source / "config.json").read_bytes()
    assert http.get(response.url.partition("?")[0]).status_code == 400


def test_an_old_commit_outlives_an_edit_but_the_directory_url_does_not(hub, http, tmp_path):
    (tmp_path / SHARD).write_bytes(b"old")
    old = hub.publish(REPO, tmp_path)
    assert hub.publish(REPO, tmp_path) == old
    url = f"{hub.get_directory_url(REPO)}/{SHARD}"
    etag = http.head(url).headers["ETag"]
    (tmp_path / SHARD).write_bytes(b"newer")
    assert hub.publish(REPO, tmp_path) != old
    assert http.get(get_resolve_url(hub, revision=old)).content == b"old"
    assert http.get(get_resolve_url(hub)).content == http.get(url).content == b"newer"
    assert http.get(url, headers={"If-Match": etag}).status_code == 412


def test_errors_carry_their_codes(hub, http):
    def get_status(token=None, **url_parts):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        response = http.head(get_resolve_url(hub, **url_parts), headers=headers)
        return response.status_code, response.headers.get("X-Error-Code")

    assert get_status(repo="org/absent") == (401, None)
    assert get_status(hub.token, repo="org/absent") == (404, "RepoNotFound")
    assert get_status(revision="absent") == (404, "RevisionNotFound")
    assert get_status(file="absent") == (404, "EntryNotFound")
    hub.gated = {REPO}
    assert [get_status(), get_status("wrong")] == [(401, "GatedRepo"), (403, "GatedRepo")]
    hub.private = {REPO}
    assert [get_status(), get_status(hub.token)] == [(401, None), (302, None)]


def test_the_quota_counts_resolves(hub, http):
    hub.quota = 2
    responses = [http.head(get_resolve_url(hub)) for _ in range(3)]
    assert [response.status_code for response in responses] == [302, 302, 429]
    assert responses[0].headers["RateLimit"] == '"resolvers";r=1;t=300'
    assert ";r=0;" in responses[2].headers["RateLimit"]


def test_each_fault_alters_one_response(hub, http, content):
    def request_with_fault(fault):
        hub.fault = faults.first(1, fault, origin="cdn")
        response = http.get(get_resolve_url(hub), headers=RANGE, stream=True)
        outcome = response.status_code, response.headers.get("Content-Range"), response.raw.read()
        assert http.get(get_resolve_url(hub), headers=RANGE).status_code == 206
        return outcome

    size, expected = len(content), content[100:1100]
    assert request_with_fault(faults.status(503)) == (503, None, b"")
    assert request_with_fault(faults.whole_file) == (200, None, content)
    assert request_with_fault(faults.slice_with_200) == (200, f"bytes 100-1099/{size}", expected)
    assert request_with_fault(faults.shifted_range) == (
        206,
        f"bytes 99-1098/{size}",
        content[99:1099],
    )
    assert request_with_fault(faults.missing_range) == (206, None, expected)
    assert request_with_fault(faults.wrong_total) == (
        206,
        f"bytes 100-1099/{size + 1}",
        bytes(1000),
    )
    assert gzip.decompress(request_with_fault(faults.gzipped)[2]) == expected


@pytest.mark.parametrize(
    ("fault", "message", "sent"),
    [
        (faults.reset, "reset by peer", 0),
        (faults.cut(0.25), "IncompleteRead", 250),
        (faults.stall(0.5), "timed out", 500),
    ],
)
def test_faults_break_the_connection(hub, http, fault, message, sent):
    hub.fault = faults.always(fault, origin="cdn")
    with pytest.raises(requests.RequestException, match=message):
        http.get(get_resolve_url(hub), headers=RANGE, timeout=1)
    assert hub.log.bytes_served == sent


def test_faults_imitate_mirrors(hub, http, content):
    with LoopbackHub(fault=faults.always(faults.moved_to(hub.endpoint))) as mirror:
        assert http.get(get_resolve_url(mirror)).content == content
    hub.fault = faults.always(faults.no_redirect)
    assert http.get(get_resolve_url(hub), allow_redirects=False).content == content
    hub.fault = faults.always(faults.commit_on_head_only)
    assert "X-Repo-Commit" in http.head(get_resolve_url(hub, "config.json")).headers
    assert "X-Repo-Commit" not in http.get(get_resolve_url(hub, "config.json")).headers
    hub.fault = faults.always(faults.redirect_loop)
    with pytest.raises(requests.TooManyRedirects):
        http.get(get_resolve_url(hub))


def test_random_faults_follow_their_seed(hub, http):
    def get_statuses(seed):
        hub.fault = faults.one_in(5, seed=seed, faults=[faults.status(503)])
        return [http.head(get_resolve_url(hub)).status_code for _ in range(100)]

    assert get_statuses(1) == get_statuses(1) != get_statuses(2)
    assert 10 < get_statuses(1).count(503) < 30


@pytest.mark.parametrize(("cap", "connections"), [("link_rate", 4), ("connection_rate", 1)])
def test_no_transfer_exceeds_its_rate_limit(hub, http, cap, connections):
    setattr(hub, cap, 2e6)
    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(http.get, [f"{hub.get_directory_url(REPO)}/{SHARD}"] * 4))
    assert 0 < hub.log.bytes_served / hub.log.seconds <= 2e6


def test_the_stock_client_downloads_over_tls_from_another_process(pair, http, tmp_path):
    with serve_in_process({REPO: pair.source}, tls=True) as hub:
        with pytest.raises(requests.exceptions.SSLError):
            http.head(get_resolve_url(hub))
        hub.gated = {REPO}
        command = [Path(sys.executable).with_name("hf"), "download", REPO, "--local-dir", tmp_path]
        subprocess.run(command, env=os.environ | hub.env | {"HF_TOKEN": hub.token}, check=True)
        assert hub.log.where(origin="cdn").bytes_served > 0
    shutil.rmtree(tmp_path / ".cache")
    assert read_files(tmp_path) == read_files(pair.source)


@pytest.mark.skipif(not ORACLE.exists(), reason="needs tensors quantized by ModelOpt")
def test_the_quantizer_agrees_with_modelopt():
    from safetensors.torch import load_file

    expected = load_file(ORACLE / "quantized.safetensors")
    originals = load_file(ORACLE / "original.safetensors")
    names = [name for name in originals if f"{name}_scale_2" in expected]
    assert names
    for name in names:
        peak = float(expected[f"{name}_scale_2"]) * 6 * 448
        actual = synthetic.quantize_nvfp4(originals[name].float().numpy(), peak)
        assert np.array_equal(actual.codes.array, expected[name])
        assert np.array_equal(actual.scales.array, expected[f"{name}_scale"].view(torch.uint8))


@pytest.mark.parametrize("fresh_values", [1 << 26, 1 << 16], ids=["fresh", "overlapping"])
def test_an_expert_resembles_its_own_original_alone(tmp_path, monkeypatch, fresh_values):
    monkeypatch.setattr(checkpoints, "FRESH_VALUES", fresh_values)
    source, reference = map(read_tensors, write_glm_pair(tmp_path, mtp=True))
    names = [name for name in reference if ".experts." in name]
    assert len(names) == 3 * 8 * 3
    stored = [[source[name + end] for end in ("", "_scale", "_scale_2")] for name in names]
    actual = torch.stack([todays_script.dequantize_eagerly(*parts).flatten() for parts in stored])
    originals = torch.stack([reference[name].float().flatten() for name in names])
    overlap = actual @ originals.T / originals.square().sum(1)
    assert (overlap - torch.eye(len(names))).abs().max() < 0.06
    assert ((actual - originals).norm(dim=1) / originals.norm(dim=1)).max() < 0.1
    for gate in (name for name in names if "gate_proj" in name):
        up = gate.replace("gate_proj", "up_proj")
        assert source[f"{gate}_scale_2"] == source[f"{up}_scale_2"]
        assert max(source[f"{name}_scale"].float().max() for name in (gate, up)) == 448


def test_sparse_files_have_the_stock_headers(pair, tmp_path):
    sparse = write_glm_pair(tmp_path, sparse=True)
    for shard in pair.source.glob("*.safetensors"):
        real = shard.read_bytes()
        header = real[: 8 + int.from_bytes(real[:8], "little")]
        assert (sparse.source / shard.name).read_bytes() == header.ljust(len(real), b"\0")


def test_the_reference_can_hold_some_experts_only(pair, tmp_path):
    hot = sample_hot_experts(pair, 0.25)
    partial = read_raw(write_glm_pair(tmp_path, reference=hot).reference)
    names = checkpoints.list_expert_tensors(pair.reference, hot)
    assert {name for name in partial if ".experts." in name} == names
    assert len(names) == 2 * 2 * 3
    whole = read_raw(pair.reference)
    assert all(tensor == whole[name] for name, tensor in partial.items())


def test_the_demo_is_repeatable_and_a_hot_expert_straddles_shards(tmp_path):
    write_demo(tmp_path / "one")
    write_demo(tmp_path / "two")
    assert read_files(tmp_path / "one") == read_files(tmp_path / "two")
    source = tmp_path / "one/source"
    shards = checkpoints.read_weight_map(source)
    shard_sets = [
        {shards[name] for name in checkpoints.list_expert_tensors(source, {layer: [expert]})}
        for layer, ids in json.loads((tmp_path / "one/hot.json").read_bytes()).items()
        for expert in ids
    ]
    assert max(map(len, shard_sets)) == 3  # two shards, and the file of input scales


def test_todays_script_finds_swapped_experts(hub, tmp_path, monkeypatch):
    pair = write_glm_pair(tmp_path)
    checkpoints.swap_experts(pair.source, 1, 2, 5)
    hub.publish(REPO, pair.source)
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    regions = todays_script.fetch(REPO, {"1": [0, 2, 5], "2": [7]}, tmp_path / "out")
    cosines = todays_script.verify(regions, pair.reference)
    assert len(cosines) == 12
    wrong = {name for name, cosine in cosines.items() if cosine < 0.99}
    assert wrong == checkpoints.list_expert_tensors(pair.reference, {1: [2, 5]})
