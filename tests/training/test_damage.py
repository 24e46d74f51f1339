"""Saves that are broken, or were edited to make the reader do something else."""

import io
import os
import pickle
import random
import zipfile
from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.metadata import MetadataIndex

from hotslice import HotsliceError
from hotslice import load_training_checkpoint as load
from hotslice.training.metadata import ChunkBounds, SavedTensor
from tests.training.tiny import CONFIG, METADATA, Tiny, has_same_state, save


class MakesDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def weights(run):
    return run / "fsdp2_epoch_2"


@contextmanager
def edit_metadata(weights):
    metadata = pickle.loads((weights / ".metadata").read_bytes())
    yield metadata
    (weights / ".metadata").write_bytes(pickle.dumps(metadata))


def get_shift_extent(metadata):
    return metadata.storage_data[MetadataIndex("model.blocks.0.shift", [0])]


def serialize_item(value, compression=zipfile.ZIP_STORED, values=None):
    original, rewritten = io.BytesIO(), io.BytesIO()
    torch.save(value, original)
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(rewritten, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, values if values and name.endswith("data/0") else old.read(name))
    return rewritten.getvalue()


def replace_shift(weights, content):
    (weights / "other.distcp").write_bytes(content)
    with edit_metadata(weights) as metadata:
        vars(get_shift_extent(metadata)).update(
            relative_path="other.distcp", offset=0, length=len(content)
        )


def test_code_in_the_metadata_is_not_run(weights, tmp_path):
    with edit_metadata(weights) as metadata:
        metadata.planner_data = MakesDirectory(tmp_path / "ran")
    with pytest.raises(HotsliceError, match="mkdir' is not on the allow-list"):
        load(weights, Tiny)
    assert not (tmp_path / "ran").exists()


def test_code_in_a_tensor_is_not_run(weights, tmp_path):
    replace_shift(weights, serialize_item(MakesDirectory(tmp_path / "ran")))
    with pytest.raises(HotsliceError, match="allow-list"):
        load(weights, Tiny)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [b"", b"text", pickle.dumps([1]), pickle.dumps({(1,): 2}), b"\x80\x04Nr\xff\xff\xff\xff."],
)
def test_other_pickles_are_refused(weights, content):
    (weights / ".metadata").write_bytes(content)
    with pytest.raises(HotsliceError, match=r"\.metadata is refused"):
        load(weights, Tiny)


def test_oversized_metadata_is_refused(weights):
    os.truncate(weights / ".metadata", 2 * 10**9 + 1)
    with pytest.raises(HotsliceError, match="over the limit"):
        load(weights, Tiny)


@pytest.mark.parametrize("name", ["../all_config.yaml", "{run}/all_config.yaml", "a\\b", "a\0"])
def test_file_names_stay_in_the_directory(run, weights, name):
    with edit_metadata(weights) as metadata:
        get_shift_extent(metadata).relative_path = name.format(run=run)
    with pytest.raises(HotsliceError, match="outside its directory"):
        load(weights, Tiny)


def test_stream_extensions_are_refused(weights):
    with edit_metadata(weights) as metadata:
        get_shift_extent(metadata).transform_descriptors = ["stream.zstd/1"]
    with pytest.raises(HotsliceError, match=r"stream\.zstd"):
        load(weights, Tiny)


def test_a_truncated_file_is_refused_before_the_model_is_built(weights):
    os.truncate(weights / "__0_0.distcp", 5000)
    with pytest.raises(HotsliceError, match=r"__0_0\.distcp is truncated"):
        load(weights, lambda *_: pytest.fail("built"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes(900), "not a zip"),
        (serialize_item(torch.ones(5)), r"shape is \[5\]"),
        (serialize_item(torch.ones(6), values=b"1234"), "fewer values"),
        (serialize_item(torch.ones(6), zipfile.ZIP_DEFLATED), "compressed"),
        (serialize_item(torch.ones(6, dtype=torch.cfloat).conj()), "conjugated"),
    ],
    ids=range(5),
)
def test_a_damaged_item_is_named(weights, content, message):
    replace_shift(weights, content)
    with pytest.raises(HotsliceError, match=rf"blocks\.0\.shift.*other\.distcp.*{message}"):
        load(weights, Tiny)


@pytest.mark.parametrize("position", [0, 1_500_000, -1])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_flipped_bit_in_a_tensor_is_refused(tmp_path, position, is_transposed):
    model, weight = torch.nn.Linear(700, 700, bias=False), torch.rand(700, 700)
    file = save(tmp_path, {"weight": weight.T if is_transposed else weight}) / "__0_0.distcp"
    content = bytearray(file.read_bytes())
    content[content.index(weight.numpy().tobytes()[:64]) + position % weight.nbytes] ^= 1
    file.write_bytes(content)
    with pytest.raises(HotsliceError, match=r"'weight'.*CRC-32"):
        load(tmp_path, lambda *_: model)


def test_a_save_without_crcs_loads(tmp_path, trained):
    torch.serialization.set_crc32_options(False)
    try:
        save(tmp_path, trained.state_dict())
    finally:
        torch.serialization.set_crc32_options(True)
    assert has_same_state(load(tmp_path, lambda *_: Tiny(CONFIG, METADATA)).model, trained)


def test_a_view_of_a_larger_storage_loads(weights):
    replace_shift(weights, serialize_item(torch.arange(10.0)[3:9]))
    assert load(weights, Tiny).model.blocks[0].shift.tolist() == [3, 4, 5, 6, 7, 8]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["bare", "fsdp2_epoch_1"])
@pytest.mark.parametrize(
    ("make_writer", "use_collectives", "message"),
    [
        (dcp.FileSystemWriter, False, "use_collectives=True"),
        (dcp.HuggingFaceStorageWriter, True, "safetensors format"),
        (
            partial(dcp.FileSystemWriter, serialization_format=SerializationFormat.SAFETENSORS),
            True,
            "safetensors serialization format",
        ),
    ],
)
def test_an_unsupported_writer_is_named(tmp_path, name, make_writer, use_collectives, message):
    model, directory = torch.nn.Linear(2, 2), tmp_path / name
    state, writer = {"model": model.state_dict()}, make_writer(str(directory))
    dcp.save(state, storage_writer=writer, no_dist=True, use_collectives=use_collectives)
    with pytest.raises(HotsliceError, match=message):
        load(directory, lambda *_: model)


def test_a_missing_chunk_is_refused(weights):
    with edit_metadata(weights) as metadata:
        metadata.state_dict_metadata["model.embed.weight"].chunks[0].sizes = torch.Size([5, 6])
    with pytest.raises(HotsliceError, match=r"gaps or overlap in embed\.weight"):
        load(weights, Tiny)


def test_optimizer_state_is_never_opened(weights, trained):
    save(weights, trained.state_dict(), optim={"moment": torch.ones(4)})
    with edit_metadata(weights) as metadata:
        metadata.storage_data[MetadataIndex("optim.moment", [0])].relative_path = "gone.distcp"
    assert load(weights, Tiny).info["unused_keys"] == []


def test_tiling_agrees_with_counting_each_element():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(2000):
        counts, chunks = torch.zeros(4, 4), []
        for _ in range(rng.randint(1, 3)):
            (top, rows), (left, columns) = rng.choices([(0, 1), (0, 2), (1, 1), (1, 2)], k=2)
            counts[top : top + rows, left : left + columns] += 1
            chunks.append((ChunkBounds((top, left), (rows, columns)), None))
        expected = bool((counts[:2, :2] == 1).all() and counts.sum() == 4)
        assert SavedTensor((2, 2), chunks).has_exact_coverage() == expected
        outcomes[expected] += 1
    assert min(outcomes[True], outcomes[False]) > 20


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_random_damage_gives_only_our_error(tmp_path, name):
    model = torch.nn.Linear(2, 2)
    file = save(tmp_path, model.state_dict()) / name
    intact, rng, refused = file.read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(intact)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        file.write_bytes(damaged)
        try:
            load(tmp_path, lambda *_: model)
        except HotsliceError:
            refused += 1
    assert refused > 30
