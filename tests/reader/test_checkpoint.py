import itertools
import multiprocessing
import pickle
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from benchmarks.todays_script import dequantize_eagerly
from hotslice import Checkpoint, HotsliceError
from testbed.checkpoints import read_tensors, save_checkpoint, write_glm_pair

KEYS = list(itertools.product((1, 2), range(8), ("gate_proj", "up_proj", "down_proj")))
BYTES = 128 * 64 * 2


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_glm_pair(tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="module")
def expected_weights(pair):
    tensors = read_tensors(pair.reference)
    return {key: tensors["model.layers.{}.mlp.experts.{}.{}.weight".format(*key)] for key in KEYS}


@pytest.fixture
def url(pair, serve):
    return serve(pair.reference)


def list_entries(cache):
    return list(Path(cache).glob("v1/entries/*/*.safetensors"))


def test_every_name_of_a_projection(pair, expected_weights):
    checkpoint = Checkpoint(pair.reference)
    assert checkpoint.experts == {1: list(range(8)), 2: list(range(8))}
    for names in (
        ("gate_proj", "gate", "w1"),
        ("up_proj", "up", "w3"),
        ("down_proj", "down", "w2"),
    ):
        assert all(
            torch.equal(checkpoint.get_expert(2, 5, n), expected_weights[2, 5, names[0]])
            for n in names
        )
    assert checkpoint.get_expert(2, 5, "up", dtype=torch.float32).dtype == torch.float32


def test_quantized_weights_are_returned_dequantized(pair, serve, tmp_path):
    stored = read_tensors(pair.source)
    checkpoint = Checkpoint(serve(pair.source), tmp_path)
    names = [
        f"model.layers.1.mlp.experts.3.up_proj.weight{end}" for end in ("", "_scale", "_scale_2")
    ]
    expected = dequantize_eagerly(*(stored[name] for name in names)).reshape(64, 128)
    assert torch.equal(checkpoint.get_expert(1, 3, "up", dtype=torch.float32), expected)
    assert torch.equal(checkpoint.get_expert(1, 3, "up"), expected.bfloat16())
    assert checkpoint.get_expert(1, 3, "up", device="meta").shape == (64, 128)
    assert all(torch.equal(checkpoint.get_tensor(name), stored[name]) for name in names)


@pytest.mark.parametrize(
    ("key", "message"),
    [((0, 0, "up"), "they are in 1-2"), ((1, 8, "up"), "it has 0-7"), ((1, -1, "up"), "it has 0-7"),
     ((1, 0, "w4"), "there are gate_proj, up_proj, down_proj")],
)  # fmt: skip
def test_a_wrong_key_says_what_exists(pair, key, message):
    with pytest.raises(KeyError, match=message):
        Checkpoint(pair.reference).get_expert(*key)


def test_a_wrong_name_and_an_unknown_format(pair, tmp_path):
    with pytest.raises(KeyError, match=r"model\.norm\.weight"):
        Checkpoint(pair.reference).get_tensor("norm.weight")
    save_checkpoint(tmp_path, {"model.layers.0.mlp.experts.0.w1.trellis": torch.ones(2, 2)})
    with pytest.raises(HotsliceError, match="unknown format"):
        Checkpoint(tmp_path).get_expert(0, 0, "gate")


def test_only_the_projection_is_fetched_and_a_warm_read_needs_no_network(
    url, hub, expected_weights, tmp_path
):
    checkpoint = Checkpoint(url, tmp_path)
    hub.reset()
    checkpoint.get_expert(1, 2, "down").zero_()
    assert hub.log.bytes_served == BYTES
    hub.reset()
    Checkpoint(url, tmp_path).get_expert(1, 2, "down").zero_()
    assert torch.equal(
        Checkpoint(url, tmp_path).get_expert(1, 2, "down"), expected_weights[1, 2, "down_proj"]
    )
    assert hub.log.connections == 0


def test_half_of_a_fused_tensor_is_fetched(hub, serve, tmp_path):
    stack = torch.randn(4, 16, 32)
    name = "model.layers.0.block_sparse_moe.input_linear.weight"
    checkpoint = Checkpoint(serve(save_checkpoint(tmp_path / "m", {name: stack})), tmp_path / "c")
    hub.reset()
    assert torch.equal(checkpoint.get_expert(0, 2, "up", dtype=torch.float32), stack[2, 8:])
    assert hub.log.bytes_served == 8 * 32 * 4


def test_a_warm_read_maps_the_cache_and_holds_no_descriptor(url, tmp_path):
    checkpoint = Checkpoint(url, tmp_path)
    checkpoint.get_expert(1, 0, "up")
    (entry,) = list_entries(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        weights = [checkpoint.get_expert(1, 0, "up") for _ in range(400)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    entry.chmod(0o644)
    with entry.open("r+b") as file:
        file.seek(-BYTES, 2)
        file.write(bytes(BYTES))
    assert not weights[-1].any()


def test_a_truncated_entry_is_fetched_again(url, expected_weights, tmp_path):
    Checkpoint(url, tmp_path).get_expert(1, 0, "up")
    (entry,) = list_entries(tmp_path)
    content = entry.read_bytes()
    for length in (0, 20, len(content) - 1):
        entry.unlink()
        entry.write_bytes(content[:length])
        assert torch.equal(
            Checkpoint(url, tmp_path).get_expert(1, 0, "up"), expected_weights[1, 0, "up_proj"]
        )


def test_a_flipped_bit_anywhere_in_the_cache_changes_no_weight(url, expected_weights, tmp_path):
    Checkpoint(url, tmp_path).get_expert(1, 0, "up")
    generator = random.Random(0)
    paths = sorted(path for path in tmp_path.rglob("*.*") if path.is_file() and path.stat().st_size)
    assert {".safetensors", ".digests", ".json"} <= {path.suffix for path in paths}
    for path in paths * 3:
        content = bytearray(path.read_bytes())
        content[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
        path.unlink()
        path.write_bytes(content)
        with Checkpoint(url, tmp_path) as checkpoint:
            actual = checkpoint.get_expert(1, 0, "up")
        assert torch.equal(actual, expected_weights[1, 0, "up_proj"])


def test_a_whole_expert_entry_serves_each_projection(url, hub, expected_weights, tmp_path):
    Checkpoint(url, tmp_path).get_expert_tensors(2, 4)
    hub.reset()
    for name in ("gate_proj", "up_proj", "down_proj"):
        actual = Checkpoint(url, tmp_path).get_expert(2, 4, name)
        assert torch.equal(actual, expected_weights[2, 4, name])
    assert hub.log.connections == 0


def test_the_least_recently_used_tensor_is_evicted(url, hub, tmp_path):
    checkpoint = Checkpoint(url, tmp_path, cache_size=3 * BYTES + 1000)
    for expert in (0, 1, 2, 0, 3):
        checkpoint.get_expert(1, expert, "up")
    hub.reset()
    for expert in (0, 2, 3):
        checkpoint.get_expert(1, expert, "up")
    assert hub.log.bytes_served == 0
    assert len(list_entries(tmp_path)) == 3


def test_a_changed_url_is_refused_until_refreshed(serve, tmp_path):
    save_checkpoint(tmp_path / "m", {"a": torch.ones(4), "b": torch.ones(4)})
    url = serve(tmp_path / "m")
    Checkpoint(url, tmp_path / "c").get_tensor("a")
    save_checkpoint(tmp_path / "m", {"a": torch.zeros(4), "b": torch.zeros(4)})
    with pytest.raises(HotsliceError, match="refresh=True"):
        Checkpoint(url, tmp_path / "c").get_tensor("b")
    assert not Checkpoint(url, tmp_path / "c", refresh=True).get_tensor("a").any()


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_local_shard_that_changes_between_reads_is_refused(tmp_path, is_renamed):
    (shard,) = save_checkpoint(tmp_path / "old", {"a": torch.ones(4)}).glob("*.safetensors")
    (other,) = save_checkpoint(tmp_path / "new", {"a": torch.zeros(4)}).glob("*.safetensors")
    checkpoint = Checkpoint(shard.parent)
    assert checkpoint.get_tensor("a").all()
    time.sleep(0.02)
    if is_renamed:
        other.replace(shard)
    else:
        shard.write_bytes(other.read_bytes())
    with pytest.raises(HotsliceError, match="has changed"):
        checkpoint.get_tensor("a")


def test_stream_keeps_order_and_its_bound(url, expected_weights, tmp_path):
    consumed = []
    keys = (consumed.append(key) or key for key in itertools.cycle(KEYS[::-1]))
    stream = Checkpoint(url, tmp_path, cache_size=0).stream(keys, ahead=4 * BYTES)
    for number, (key, weight) in enumerate(itertools.islice(stream, 60)):
        assert key == consumed[number] and torch.equal(weight, expected_weights[key])
        assert len(consumed) == number + 4


def test_threads(url, expected_weights, tmp_path):
    checkpoint = Checkpoint(url, tmp_path, cache_size=5 * BYTES)
    with ThreadPoolExecutor(8) as pool:
        weights = list(pool.map(lambda key: checkpoint.get_expert(*key), KEYS * 2))
    assert all(
        torch.equal(w, expected_weights[key]) for key, w in zip(KEYS * 2, weights, strict=True)
    )


class Weights(torch.utils.data.Dataset):
    def __init__(self, checkpoint):
        self.checkpoint = checkpoint

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.checkpoint.get_expert(*KEYS[index])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start_method", [None, "fork"])
def test_dataloader_workers_after_use_and_after_pickling(
    url, expected_weights, tmp_path, start_method
):
    checkpoint = Checkpoint(url, tmp_path)
    checkpoint.get_expert(*KEYS[-1])
    # The default start method, forkserver, pickles it anyway.
    for used in [checkpoint, pickle.loads(pickle.dumps(checkpoint))][: 2 if start_method else 1]:
        loader = torch.utils.data.DataLoader(
            Weights(used), None, num_workers=2, timeout=120, multiprocessing_context=start_method
        )
        assert all(
            torch.equal(w, expected_weights[key]) for key, w in zip(KEYS[:12], loader, strict=True)
        )


@pytest.mark.filterwarnings("ignore")
def test_four_processes_share_a_small_cache(url, expected_weights, tmp_path):
    cache_size = 6 * BYTES

    def read(seed):
        checkpoint = Checkpoint(url, tmp_path, cache_size)
        for key in random.Random(seed).choices(KEYS[:16], k=80):
            assert torch.equal(checkpoint.get_expert(*key), expected_weights[key])

    workers = [multiprocessing.get_context("fork").Process(target=read, args=[n]) for n in range(4)]
    for worker in workers:
        worker.start()
    max_count = 0
    while any(worker.is_alive() for worker in workers):
        # An entry that is in two listings in a row was there between them.
        max_count = max(max_count, len(set(list_entries(tmp_path)) & set(list_entries(tmp_path))))
        workers[0].join(0.01)
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert 0 < max_count * BYTES <= cache_size
    assert sum(path.stat().st_size for path in list_entries(tmp_path)) <= cache_size


def test_misuse_is_named(pair):
    with pytest.raises(HotsliceError, match="connections"):
        Checkpoint(pair.reference, connections=0)
    with pytest.raises(HotsliceError, match="floating-point"):
        Checkpoint(pair.reference).get_expert(1, 0, "up", dtype=torch.int8)
    with pytest.raises(KeyError, match="layer, expert, projection"):
        list(Checkpoint(pair.reference).stream([(1, 0)]))


def test_closing_during_a_stream_is_named_and_harms_nothing(url, hub, expected_weights, tmp_path):
    checkpoint = Checkpoint(url, tmp_path, connections=1)

    def keys():
        yield from KEYS
        checkpoint.close()

    hub.latency = 0.2
    with pytest.raises(HotsliceError, match="closed"):
        list(checkpoint.stream(keys()))
    hub.latency = 0
    assert torch.equal(checkpoint.get_expert(*KEYS[-1]), expected_weights[KEYS[-1]])
