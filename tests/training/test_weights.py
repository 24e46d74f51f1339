from fractions import Fraction

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from hotslice import HotsliceError
from hotslice import load_training_checkpoint as load
from tests.training.tiny import CONFIG, METADATA, TOKENS, Tiny, has_same_state, save, write_configs


def load_state(run, state, build=Tiny, **others):
    save(run / "fsdp2_epoch_3", state, **others)
    return load(run, build, param_dtype="fp32")


def make_module(**buffers):
    module = nn.Module()
    for name, buffer in buffers.items():
        module.register_buffer(name, buffer)
    return module


class Stateful(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize(
    ("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half), ("float32", torch.float)]
)
def test_parameters_take_the_runs_dtype_and_buffers_keep_theirs(run, trained, name, dtype):
    write_configs(run, CONFIG | {"fwd_bwd_dtype": name})
    model = load(run, Tiny).model
    for actual, expected in zip(model.parameters(), trained.parameters(), strict=True):
        torch.testing.assert_close(actual, expected.to(dtype), rtol=0, atol=0)
    for actual, expected in zip(model.buffers(), trained.buffers(), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert model.head.weight is model.embed.weight


def test_a_model_built_narrow_loses_no_precision(run, trained):
    model = load(run, lambda *configs: Tiny(*configs).half(), param_dtype=torch.float32).model
    assert torch.equal(model.embed.weight, trained.embed.weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"param_dtype": "int8"}, "not a dtype"),
        ({"device": "gpu"}, "not usable"),
        ({"device": "cuda:99"}, "not usable"),
        ({"device": "meta"}, "cannot hold"),
    ],
)
def test_bad_options_are_refused(run, options, message):
    with pytest.raises(HotsliceError, match=message):
        load(run, Tiny, **options)


def test_build_model_runs_on_the_device(run, trained):
    with torch.device("meta"):
        model = load(run, Tiny, device="cpu", param_dtype="fp32").model
    assert torch.equal(model(TOKENS), trained(TOKENS))


def test_build_model_returns_a_module_and_keeps_its_own_errors(run):
    with pytest.raises(HotsliceError, match="returned a NoneType"):
        load(run, lambda *_: None)
    with pytest.raises(FileNotFoundError):
        load(run, lambda *_: (run / "absent").read_text())


def test_a_meta_model_is_filled_unless_a_buffer_is_derived(run, trained):
    def build(config, metadata, positions=None):
        with torch.device("meta"):
            model = Tiny(config, metadata)
        model.positions = model.positions if positions is None else positions
        return model

    model = load(run, lambda *c: build(*c, trained.positions), param_dtype="fp32").model
    assert torch.equal(model(TOKENS), trained(TOKENS))
    assert model.head.weight is model.embed.weight
    with pytest.raises(HotsliceError, match="'positions' is on the meta device"):
        load(run, build)


def test_keys_that_the_model_lacks_are_reported(run, trained):
    state = trained.state_dict() | {"probe.weight": torch.ones(2), "positions": torch.ones(16)}
    loaded = load_state(run, state, optim={"moment": torch.ones(3), "rate": Fraction(1, 3)})
    assert loaded.info["unused_keys"] == ["positions", "probe.weight"]
    assert torch.equal(loaded.model(TOKENS), trained(TOKENS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks.1.shift": None}, r"lacks 1 of the model's keys: blocks\.1\.shift"),
        ({"embed.weight": None, "head.weight": None}, "lacks 2"),
        ({"blocks.0.shift": torch.ones(1)}, r"shift is \[1\] there and \[6\]"),
        ({"blocks.0.shift": 3}, "not a tensor there"),
        ({"blocks.0.shift": torch.ones(6, dtype=torch.cfloat)}, "cannot hold"),
        ({"head.weight": torch.ones(11, 6)}, "ties head.weight to embed.weight"),
        ({"_orig_mod.head.weight": torch.ones(11, 6)}, "with and without a wrapper"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(run, trained, changes, message):
    state = {k: v for k, v in (trained.state_dict() | changes).items() if v is not None}
    with pytest.raises(HotsliceError, match=message):
        load_state(run, state)


@pytest.mark.parametrize("dropped", ["embed.weight", "head.weight"])
def test_one_name_of_a_tied_weight_is_enough(run, trained, dropped):
    state = {key: value for key, value in trained.state_dict().items() if key != dropped}
    assert has_same_state(load_state(run, state).model, trained)


def test_wrapper_names_are_ignored_on_both_sides(run, trained):
    def build(config, metadata):
        model = Tiny(config, metadata)
        model.blocks[1] = checkpoint_wrapper(model.blocks[1])
        return torch.compile(model, backend="eager")

    state = {
        key.replace("blocks.0.", "blocks.0._orig_mod._checkpoint_wrapped_module."): value
        for key, value in trained.state_dict().items()
    }
    assert has_same_state(load_state(run, state, build).model._orig_mod, trained)


def test_every_dtype_layout_and_size_round_trips(tmp_path):
    dtypes = "bool uint8 int8 int16 int32 int64 uint16 half bfloat16 double cfloat float8_e4m3fn"
    tensors = {f"as_{n}": torch.arange(5).to(getattr(torch, n)) for n in dtypes.split()} | {
        "scalar": torch.tensor(3),
        "empty": torch.ones(0, 3),
        "transposed": torch.rand(3, 5).T,
        "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "offset": torch.rand(9)[4:],
        "many_bands": torch.rand(700, 1001),
        "long_rows": torch.rand(2, 300_001),
    }
    zeros = {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in tensors.items()}
    model = load(save(tmp_path, tensors), lambda *_: make_module(**zeros)).model
    torch.testing.assert_close(dict(model.state_dict()), tensors, rtol=0, atol=0)


def test_extra_state_loads_unless_it_is_an_object(tmp_path):
    state = {"calls": 3, "names": ["a"], "scales": [torch.tensor(2.0)]}
    save(tmp_path / "plain", Stateful(state).state_dict())
    zeros = {"calls": 0, "names": [], "scales": [torch.tensor(0.0)]}
    assert load(tmp_path / "plain", lambda *_: Stateful(zeros)).model.state == state

    save(tmp_path / "object", Stateful(Fraction(1, 3)).state_dict())
    with pytest.raises(HotsliceError, match="pickled object"):
        load(tmp_path / "object", lambda *_: Stateful(None))


def test_a_load_allocates_one_model_and_one_band(tmp_path):
    save(tmp_path, nn.Linear(2048, 2048, bias=False).state_dict())
    model = nn.Linear(2048, 2048, bias=False, device="meta")
    with torch.profiler.profile(profile_memory=True) as profile:
        load(tmp_path, lambda *_: model, param_dtype="bf16")
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert model.weight.nbytes <= allocated <= model.weight.nbytes + 2**21


def test_a_save_without_the_model_prefix_is_refused(run):
    with pytest.raises(HotsliceError, match=r"only under \['app'\]"):
        load_state(run, {}, app=Tiny(CONFIG, METADATA).state_dict())


def test_load_hooks_see_the_loaded_weights(run, trained):
    seen = []

    def build(config, metadata):
        model = Tiny(config, metadata)
        model.register_load_state_dict_post_hook(
            lambda m, _: seen.append(has_same_state(m, trained))
        )
        return model

    load(run, build, param_dtype="fp32")
    assert seen == [True]


@pytest.mark.parametrize("kind", ["pre_hook", "_load_from_state_dict", "load_state_dict"])
def test_each_customization_of_loading_runs(tmp_path, kind):
    """The loader detects these through torch's private attributes, so this is their contract."""
    calls = []

    def override(self, *arguments, **options):
        calls.append(kind)
        return getattr(nn.Linear, kind)(self, *arguments, **options)

    if kind == "pre_hook":
        model = nn.Linear(2, 2)
        model.register_load_state_dict_pre_hook(lambda *_: calls.append(kind))
    else:
        model = type("Custom", (nn.Linear,), {kind: override})(2, 2)
    load(save(tmp_path, model.state_dict()), lambda *_: model)
    assert calls == [kind]


def test_a_transformers_moe_loads_to_the_same_logits(tmp_path):
    transformers = pytest.importorskip("transformers")

    def build(*_):
        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.GraniteMoeConfig(
            vocab_size=11, num_hidden_layers=2, tie_word_embeddings=True, **sizes
        )
        return transformers.GraniteMoeForCausalLM(config)

    trained = build().eval()
    loaded = load(save(tmp_path, trained.state_dict()), build)
    assert torch.equal(loaded.model(TOKENS).logits, trained(TOKENS).logits)
    assert loaded.info["num_params"] == trained.num_parameters()


def test_a_lazy_module_is_refused(tmp_path):
    save(tmp_path, nn.Linear(3, 2).state_dict())
    with pytest.raises(HotsliceError, match="no shape yet"):
        load(tmp_path, lambda *_: nn.LazyLinear(2))
