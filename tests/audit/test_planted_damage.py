"""Damage in each kind of weight is reported on that weight and on no other."""

import pytest
import torch

from tests.audit.models import LAYER, build_pair, list_problems, save_model


def set_rows(rows, value):
    def edit(tensor):
        edited = tensor.float()
        edited[rows] = value
        return edited.to(tensor.dtype)

    return edit


def reverse_rows(tensor):
    return tensor.flip(0)


Q_PROJ, UP_PROJ = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.shared_experts.up_proj"
NORM, ROUTER = f"{LAYER}.input_layernorm.weight", f"{LAYER}.mlp.gate"
# The tensor, its damage, and the status and the code that its weight must get.
COMMON = [
    ("model.embed_tokens.weight", reverse_rows, "fail", "unrelated"),
    ("lm_head.weight", lambda t: t + 1e-4, "fail", "values_differ"),
    (f"{Q_PROJ}.weight_packed", reverse_rows, "fail", "unrelated"),
    (f"{Q_PROJ}.weight_scale", set_rows(slice(None), torch.nan), "fail", "not_finite"),
    (f"{Q_PROJ}.weight_global_scale", lambda t: t * 1.2, "fail", "scale_off"),
    (f"{Q_PROJ}.input_global_scale", lambda t: t * 1e30, "warn", "bad_activation_scale"),
    (f"{Q_PROJ}.bias", torch.zeros_like, "fail", "values_differ"),
    (NORM, lambda t: t + 1, "fail", "shifted_by_one"),
    (NORM, lambda t: t - 1, "fail", "shifted_by_one"),
    ("model.norm.weight", set_rows(77, 0.5), "fail", "values_differ"),
]
MOE = [
    (f"{ROUTER}.weight", reverse_rows, "fail", "unrelated"),
    (f"{ROUTER}.weight", set_rows((5, 9), 0.5), "fail", "rows_damaged"),
    (f"{ROUTER}.e_score_correction_bias", reverse_rows, "fail", "values_differ"),
    (f"{ROUTER}.e_score_correction_bias", torch.zeros_like, "fail", "values_differ"),
    (f"{ROUTER}.e_score_correction_bias", torch.Tensor.bfloat16, "warn", "router_bias_rounded"),
    (f"{UP_PROJ}.weight_packed", reverse_rows, "fail", "unrelated"),
    (f"{LAYER}.mlp.experts.3.up_proj.weight_global_scale", lambda t: t * 2, "fail", "scale_off"),
]


def get_row_name(tensor_name):
    if ".experts." in tensor_name:
        return tensor_name.removeprefix("model.").replace(".mlp", "").rpartition(".")[0]
    module, _, role = tensor_name.rpartition(".")
    return tensor_name if "bias" in role else f"{module}.weight"


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    ("moe", "name", "damage", "status", "code"),
    [(False, *case) for case in COMMON] + [(True, *case) for case in COMMON[::3] + MOE],
)
def test_damage_is_reported_on_its_weight_alone(
    moe, name, damage, status, code, is_remote, tmp_path, audit, serve
):
    source, original = build_pair(moe=moe)
    source[0][name] = damage(source[0][name])
    sides = save_model(tmp_path / "source", source), save_model(tmp_path / "original", original)
    results = audit(*map(serve, sides), coverage=0.02) if is_remote else audit(*sides)
    assert list_problems(results) == {get_row_name(name): (status, code)}
    assert sum(result.status == "pass" for result in results.values()) == len(results) - 1


def test_zeroed_rows_of_a_local_source_are_added_to_the_sample(tmp_path, audit, serve):
    source, original = build_pair(moe=False)
    name = "model.embed_tokens.weight"
    source[0][name] = set_rows([3, 400], 0)(source[0][name])
    source = save_model(tmp_path / "source", source)
    results = audit(source, serve(save_model(tmp_path / "original", original)), coverage=0.02)
    assert list_problems(results) == {name: ("fail", "rows_blanked")}
    assert results[name].reason.startswith("rows blanked: rows 3, 400")
    assert list_problems(audit(source)) == {name: ("warn", "blank_data")}


def test_without_a_reference_nothing_passes_and_nan_fails(tmp_path, audit, serve):
    source, _ = build_pair(moe=True)
    source[0][NORM] = set_rows(3, torch.nan)(source[0][NORM])
    results = audit(serve(save_model(tmp_path, source)), coverage=0.02)
    assert list_problems(results) == {NORM: ("fail", "not_finite")}
    assert {r.reason for name, r in results.items() if name != NORM} == {"no reference"}


@pytest.mark.parametrize("mlp", ["mlp.shared_experts", "mlp.experts.2"])
def test_swapped_gate_and_up_are_named(mlp, tmp_path, audit, serve):
    source, original = build_pair(moe=True)
    for role in ("weight_packed", "weight_scale"):
        gate, up = (f"{LAYER}.{mlp}.{name}_proj.{role}" for name in ("gate", "up"))
        source[0][gate], source[0][up] = source[0][up], source[0][gate]
    sides = save_model(tmp_path / "source", source), save_model(tmp_path / "original", original)
    expected = dict.fromkeys(map(get_row_name, (gate, up)), ("fail", "gate_up_swapped"))
    assert list_problems(audit(*map(serve, sides), coverage=0.02)) == expected
