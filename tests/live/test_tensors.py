import hashlib
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from hotslice import HotsliceError, WeightChecker
from hotslice.chunks import iter_chunks
from hotslice.formats.definition import TORCH_DTYPES
from hotslice.live.errors import WeightMismatch
from hotslice.live.memory import CHUNK_SIZE
from tests.live.models import build_module, get_differences, hash_tensor, make_random_tensor

DTYPES = [*TORCH_DTYPES.values(), torch.complex128, torch.float4_e2m1fn_x2]


def take_snapshot(model):
    checker = WeightChecker(model)
    checker.snapshot()
    return checker


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reset_changes_every_tensor_in_place(dtype):
    memory = torch.zeros(5, 64 * dtype.itemsize, dtype=torch.uint8)
    rows = memory.view(dtype)
    model = nn.Module()
    views = {
        "scalar": rows[0, 1],
        "strided": rows[1:3, ::2].T,
        "expanded": rows[3].expand(4, 64),
        "unaligned": rows[4, 1:9],
    }
    for name, view in (views | {"empty": rows[:0]}).items():
        model.register_buffer(name, view)
    checker = take_snapshot(model)
    before = checker.checksum()

    checker.reset_tensors()
    found = get_differences(checker, allow_quant_error=True)
    assert found.keys() == views.keys()
    for name, view in views.items():
        assert math.isfinite(found[name].max_abs_err)
        assert dtype == torch.bool or found[name].num_exceed == view.numel()
        assert checker.checksum()["checksums"][name] != before["checksums"][name]
    assert not memory.view(5, 64, -1)[1:3, 1::2].any()

    memory.zero_()
    checker.compare()
    assert checker.checksum() == before


def test_noise_over_noise_changes_every_element_and_preserves_the_global_generator():
    checker = WeightChecker(build_module({"a": torch.zeros(CHUNK_SIZE + 3).to(torch.float8_e5m2)}))
    random_state = torch.get_rng_state()
    checker.reset_tensors()
    checker.snapshot()
    checker.reset_tensors()
    assert get_differences(checker)["a"].num_exceed == CHUNK_SIZE + 3
    assert torch.equal(torch.get_rng_state(), random_state)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(1, 40))
def test_chunks_are_bounded_and_in_order(shape, size):
    tensor = torch.arange(math.prod(shape)).reshape(shape).transpose(0, -1)
    chunks = [chunk.flatten() for chunk in iter_chunks(tensor, size)]
    assert max(map(len, chunks)) <= size
    assert torch.equal(torch.cat(chunks), tensor.flatten())


def test_one_error_gives_each_tensor_with_its_figures():
    model = build_module(
        {"a": torch.zeros(2, CHUNK_SIZE), "b": torch.tensor([2**62]), "c": torch.ones(3)}
    )
    checker = take_snapshot(model)
    model.a[0, 0], model.a[-1, -1] = 1, -3
    model.b += 1
    with pytest.raises(WeightMismatch) as caught:
        checker.compare(allow_quant_error=True)
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error).splitlines()[1:] == [
        f"  a: max_abs_err=3 mean_abs_err={2 / CHUNK_SIZE:.6g} num_exceed=2",
        "  b: max_abs_err=1 mean_abs_err=1 num_exceed=1",
    ]
    assert error.differences == caught.value.differences


def test_nan_equals_only_nan():
    model = build_module({"a": torch.tensor([math.nan, math.inf, 0.0, 1.0])})
    checker = take_snapshot(model)
    model.a[0], model.a[2] = -math.nan, -0.0
    checker.compare()
    model.a[3] = math.nan
    assert get_differences(checker)["a"][-3:] == (math.inf, math.inf, 1)


def test_strides_do_not_matter():
    weight = make_random_tensor(1100, 600)
    model = build_module({"a": weight})
    checker = take_snapshot(model)
    model.a.data = weight.T.contiguous().T
    checker.compare()
    assert checker.checksum()["checksums"] == {"a": hash_tensor(weight)}


def test_a_replaced_model_is_followed_and_changes_of_structure_are_named():
    one = torch.ones(2)
    current = build_module(dict.fromkeys(["same", "gone", "shape", "dtype", "meta"], one))
    checker = take_snapshot(lambda: current)
    current = build_module(
        {"same": one, "new": one, "shape": one[None], "dtype": one.half(), "meta": one.to("meta")}
    )
    assert {name: found.note for name, found in get_differences(checker).items()} == {
        "gone": "in the snapshot, but not in the model",
        "new": "in the model, but not in the snapshot",
        "shape": "shape was [2], is [1, 2]",
        "dtype": "dtype was torch.float32, is torch.float16",
        "meta": "has no values: it is on the meta device",
    }


def test_tied_weights_are_overwritten_once_and_a_broken_tie_is_found():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    for layer, flag in zip(model, [torch.tensor(True)] * 2, strict=True):
        layer.register_buffer("flag", flag)
    checker = take_snapshot(model)
    original = model[0].weight.detach().clone()
    checker.reset_tensors()
    assert model[1].weight is model[0].weight
    model[0].weight = nn.Parameter(original)
    assert get_differences(checker).keys() == {"1.weight", "0.flag", "1.flag"}


def test_derived_and_marked_tensors_are_skipped():
    model = build_module({"kept": torch.ones(2), "marked": torch.ones(2)})
    model.marked._skip_weight_check = True
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    for name in ("cos_sin_cache", "original_inv_freq", "freqs_cis", "expert_mask_gpu"):
        model.register_buffer(name, torch.ones(2))
    skipped_tensors = [model.marked, *model.buffers()]
    checker = take_snapshot(model)
    assert checker.checksum()["checksums"].keys() == {"kept"}
    checker.reset_tensors()
    assert all(tensor.tolist() == [1, 1] for tensor in skipped_tensors)
    for tensor in skipped_tensors:
        tensor.zero_()
    assert get_differences(checker).keys() == {"kept"}
    model.marked = nn.Parameter(torch.zeros(3))
    assert get_differences(checker).keys() == {"kept"}


def test_the_attention_scales_that_vllm_derives_are_skipped():
    model = build_module({"attn.k_scale": torch.ones(()), "attn.input_k_scale": torch.ones(())})
    model.attn.register_buffer("kv_k_scale", torch.ones(()))
    derived = ["_q_scale", "_k_scale", "_v_scale", "_prob_scale"]
    for name in derived:
        model.attn.register_buffer(name, torch.ones(()))
    checker = take_snapshot(model)
    checker.reset_tensors()
    assert [model.attn.get_buffer(name).item() for name in derived] == [1, 1, 1, 1]
    loaded = {"attn.k_scale", "attn.input_k_scale", "attn.kv_k_scale"}
    assert get_differences(checker).keys() == checker.checksum()["checksums"].keys() == loaded


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64], ids=str)
def test_integer_errors_span_the_whole_range(dtype):
    limits = torch.iinfo(dtype)
    model = build_module({"a": torch.tensor([limits.min, limits.max], dtype=dtype)})
    checker = take_snapshot(model)
    model.a.data = torch.tensor([limits.max, limits.max - 1], dtype=dtype)
    assert get_differences(checker)["a"][-3:] == (2.0**64, 2.0**63, 2)


def test_inference_tensors_and_wrapper_subclasses():
    with torch.inference_mode():
        model = nn.Linear(2, 2, bias=False)
    model.register_buffer("pair", TwoTensor(torch.ones(2), torch.ones(2)))
    checker = take_snapshot(model)
    checker.reset_tensors()
    assert get_differences(checker).keys() == {"weight", "pair.a", "pair.b"}


def test_a_reset_model_still_trains():
    model = nn.Linear(2, 2)
    WeightChecker(model).reset_tensors()
    model(torch.ones(2)).sum().backward()
    assert model.bias.grad.tolist() == [1, 1]


@pytest.mark.parametrize("action", ["snapshot", "reset_tensors", "checksum"])
@pytest.mark.parametrize("valueless_module", [nn.Linear(2, 2, device="meta"), nn.LazyLinear(2)])
def test_tensors_with_no_values_are_refused_before_anything_is_written(action, valueless_module):
    model = nn.Sequential(build_module({"a": torch.ones(2)}), valueless_module)
    with pytest.raises(HotsliceError, match=r"no values.*1\.weight"):
        WeightChecker(model).handle(action)
    assert model[0].a.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("model", "action", "message"),
    [
        (nn.Module(), "compare", "Call snapshot"),
        (nn.Module(), "reset", "Unsupported action 'reset'. Use one of snapshot, reset_tensors"),
        (lambda: None, "snapshot", "is a NoneType"),
        (build_module({"a": torch.eye(2).to_sparse()}), "snapshot", "a is a sparse"),
    ],
)
def test_misuse_raises_a_clear_error(model, action, message):
    with pytest.raises(HotsliceError, match=message):
        WeightChecker(model).handle(action)


@pytest.mark.parametrize("container", [dict, SimpleNamespace])
def test_checksum(container):
    tensors = {"b": make_random_tensor(3), "a": torch.arange(3)}
    result = WeightChecker(build_module(tensors), container(tp_rank=1, tp_size=4)).handle(
        "checksum"
    )
    lines = f"a {hash_tensor(tensors['a'])}\nb {hash_tensor(tensors['b'])}\n"
    ranks = {"tp_rank": 1, "dp_rank": 0, "pp_rank": 0, "rank": 0}
    assert result == {
        "checksums": {name: hash_tensor(tensor) for name, tensor in tensors.items()},
        "per_gpu_checksum": hashlib.sha256(lines.encode()).hexdigest(),
        "parallelism_info": ranks | {"tp_size": 4, "dp_size": 1, "pp_size": 1, "size": 1},
    }
