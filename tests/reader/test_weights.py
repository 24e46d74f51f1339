"""Reading by name. The expected values are computed here, from the tensors that were saved."""

import pytest
import torch

from hotslice import Checkpoint, HotsliceError
from testbed.checkpoints import save_checkpoint

ATTENTION = "model.layers.0.self_attn.q_proj"
EXPERT = "model.layers.0.mlp.experts.1.up_proj"
STACK = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.fixture(scope="module")
def stored():
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    tensors = {"model.norm.weight": draw(8), "model.conv.weight": draw(2, 3, 4).bfloat16()}
    for module in (ATTENTION, EXPERT):
        tensors[f"{module}.weight"] = (100 * draw(6, 8)).to(torch.float8_e4m3fn)
        tensors[f"{module}.weight_scale"] = draw(6, 1).abs() / 100
        tensors[f"{module}.input_scale"] = draw(1).abs()
    return tensors | {
        "lm_head.weight": draw(4000, 8),
        f"{ATTENTION}.bias": draw(6),
        STACK: (100 * draw(3, 12, 8)).to(torch.float8_e4m3fn),
        f"{STACK}_scale": draw(3, 12, 1).abs(),
        "model.layers.1.mlp.experts.down_proj": draw(3, 8, 6),
        "model.packed.trellis": torch.ones(2, 2, dtype=torch.int16),
        "model.position_ids": torch.arange(4),
    }


@pytest.fixture(params=["directory", "url"])
def checkpoint(request, stored, tmp_path):
    directory = save_checkpoint(tmp_path / "model", stored)
    location = request.getfixturevalue("serve")(directory) if request.param == "url" else directory
    with Checkpoint(location, tmp_path / "cache") as checkpoint:
        yield checkpoint


def test_tensors_are_listed_with_their_shapes(checkpoint, stored):
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    assert shapes == {name: tensor.shape for name, tensor in stored.items()}
    assert checkpoint.tensors[STACK].dtype == "F8_E4M3"


def test_a_quantized_weight_is_dequantized_by_either_name(checkpoint, stored):
    for module in (ATTENTION, EXPERT):
        expected = stored[f"{module}.weight"].float() * stored[f"{module}.weight_scale"]
        assert torch.equal(checkpoint.get_weight(module, dtype=torch.float32), expected)
        assert torch.equal(checkpoint.get_weight(f"{module}.weight"), expected.bfloat16())


def test_a_quantized_stack_is_dequantized_whole(checkpoint, stored):
    expected = stored[STACK].float() * stored[f"{STACK}_scale"]
    assert torch.equal(checkpoint.get_weight(STACK, dtype=torch.float32), expected)


def test_plain_floats_of_any_rank_are_weights(checkpoint, stored):
    names = [
        name for name, tensor in stored.items() if tensor.dtype in (torch.float, torch.bfloat16)
    ]
    assert len(names) == 10
    for name in names:
        assert torch.equal(checkpoint.get_weight(name, dtype=torch.float32), stored[name].float())
    with pytest.raises(KeyError, match=r"model\.norm\.weight"):
        checkpoint.get_weight("norm.weight")


def test_codes_are_never_cast_to_floats(checkpoint, stored):
    for name in (f"{ATTENTION}.weight", f"{EXPERT}.weight", STACK, "model.packed.trellis"):
        with pytest.raises(HotsliceError, match="get_weight"):
            checkpoint.get_tensor(name, dtype=torch.bfloat16)
        actual = checkpoint.get_tensor(name, dtype=stored[name].dtype)
        assert torch.equal(actual.view(torch.uint8), stored[name].view(torch.uint8))
    for name in (f"{EXPERT}.weight_scale", "model.position_ids"):
        assert torch.equal(checkpoint.get_tensor(name, dtype=torch.double), stored[name].double())


def test_an_expert_gives_its_stored_tensors(checkpoint, stored):
    expected = {name: tensor for name, tensor in stored.items() if name.startswith(EXPERT)}
    torch.testing.assert_close(checkpoint.get_expert_tensors(0, 1), expected, rtol=0, atol=0)
    expected = {f"{name}.2": tensor[2] for name, tensor in stored.items() if "layers.1" in name}
    torch.testing.assert_close(checkpoint.get_expert_tensors(1, 2), expected, rtol=0, atol=0)


def test_writing_to_a_result_changes_no_later_read(checkpoint, stored):
    for name in ["model.norm.weight", "lm_head.weight"] * 3:
        actual = checkpoint.get_tensor(name)
        assert torch.equal(actual, stored[name])
        actual.zero_()


def test_streaming_a_fused_gate_and_up_fetches_them_once(stored, hub, serve, tmp_path):
    checkpoint = Checkpoint(serve(save_checkpoint(tmp_path / "model", stored)), tmp_path / "cache")
    hub.reset()
    results = checkpoint.stream([(1, 2, "gate"), (1, 2, "up")], dtype=torch.float32)
    expected = stored[STACK][2].float() * stored[f"{STACK}_scale"][2]
    assert torch.equal(torch.cat([weight for _, weight in results]), expected)
    assert hub.log.bytes_served == 12 * 8 + 12 * 4
