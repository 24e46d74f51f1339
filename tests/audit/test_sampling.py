"""What an audit reads of remote checkpoints, in every layout."""

import pytest
import torch

from hotslice.verify.audit.plan import plan_audit
from testbed.checkpoints import write_glm_pair
from testbed.quantizers import QUANTIZERS
from tests.audit.models import LAYER, build_pair, list_problems, save_model

EXPERTS = "model.layers.0.mlp.experts"


def draw_normal(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return (0.02 * torch.randn(shape, generator=generator)).bfloat16()


def test_the_planned_bytes_are_fetched_once_and_are_under_3_percent(
    tmp_path, hub, audit, open_checkpoint
):
    pair = write_glm_pair(tmp_path, layers=3, experts=32, hidden=1024, inner=256)
    for name, directory in pair._asdict().items():
        hub.publish(f"org/{name}", directory)
    urls = [hub.get_directory_url(f"org/{name}") for name in pair._fields]
    sides = [open_checkpoint(url)[0] for url in urls]
    header_bytes = hub.log.bytes_served
    overview = plan_audit(*sides, coverage=0.02, seed=0, whole_count=0).overview
    costs = overview.source, overview.reference

    hub.reset()
    results = audit(*urls, coverage=0.02)
    assert {result.status for result in results.values()} == {"pass"}
    assert hub.log.bytes_served < 0.03 * sum(cost.checkpoint_bytes for cost in costs)
    planned = sum(cost.fetched_bytes for cost in costs)
    assert hub.log.bytes_served - header_bytes == pytest.approx(planned, rel=0.01)

    hub.reset()
    assert audit(*urls, coverage=0.02) == results
    assert hub.log.bytes_served == header_bytes


def test_parts_cover_every_weight_once(tmp_path, audit, open_checkpoint):
    sides = [save_model(tmp_path / str(i), m) for i, m in enumerate(build_pair(moe=True))]
    metadata = [open_checkpoint(side)[0] for side in sides]
    plan = plan_audit(*metadata, coverage=1, seed=0, whole_count=0, part_size=1)
    assert list(plan.parts) == ["layers-000-000", "layers-001-001"]
    assert audit(*sides, part_size=1) == audit(*sides)


def test_whole_count_weights_are_read_in_full(tmp_path, audit, serve):
    sides = [serve(save_model(tmp_path / str(i), m)) for i, m in enumerate(build_pair(moe=True))]
    results = audit(*sides, coverage=0.02, whole_count=3).values()
    whole = [result for result in results if result.rows_compared == result.rows]
    assert sum(result.name.endswith(("_proj", "_proj.weight")) for result in whole) == 3
    assert {"router", "router bias", "norm", "bias"} <= {result.kind for result in whole}


def store_experts(weights, layout):
    if layout == "transposed":
        return {f"{EXPERTS}.down_proj": weights.mT}
    modules = (QUANTIZERS[layout](weight).tensors for weight in weights)
    return {
        f"{EXPERTS}.{expert}.down_proj.{role}": tensor
        for expert, module in enumerate(modules)
        for role, tensor in module.items()
    }


@pytest.mark.parametrize(
    "layouts",
    [
        ("transposed", "transposed"),
        ("transposed", "ct_fp8_block"),
        ("ct_mxfp4", "transposed"),
        ("ct_fp8_block", "ct_int4_asym"),
        ("ct_int4_asym", "ct_nvfp4"),
    ],
)
def test_bands_of_rows_and_of_columns_are_compared(layouts, tmp_path, audit, serve):
    weights = draw_normal(0, 2, 256, 512)
    edited = torch.stack([weights[0], draw_normal(1, 256, 512)])
    config = {"model_type": "llama4"}
    sides = [
        serve(save_model(tmp_path / str(i), (store_experts(w, layout), config)))
        for i, (w, layout) in enumerate(zip((edited, weights), layouts, strict=True))
    ]
    results = audit(*sides, coverage=0.02)
    assert list_problems(results) == {"layers.0.experts.1.down_proj": ("fail", "unrelated")}
    assert all(0 < result.weights_scanned <= 256 * 512 / 8 for result in results.values())


@pytest.mark.parametrize("factor", [1, 2])
def test_a_gptq_source_is_sampled_by_columns(factor, tmp_path, hub, audit, serve):
    codes = (128 * draw_normal(0, 2048, 128).float()).round().clamp(-8, 7).long() + 8
    words = (codes.reshape(-1, 8, 128) << 4 * torch.arange(8)[:, None]).sum(1).int()
    tensors = {
        "proj.qweight": words,
        "proj.scales": torch.full((16, 128), factor / 128).half(),
        "proj.qzeros": torch.full((16, 16), 0x77777777, dtype=torch.int32),
        "proj.g_idx": (torch.arange(2048) // 128).int(),
    }
    source = serve(save_model(tmp_path / "source", (tensors, {})))
    original = save_model(tmp_path / "original", ({"proj.weight": (codes.T - 8) / 128}, {}))
    (result,) = audit(source, original, coverage=0.02).values()
    assert (result.format, result.code) == ("gptq", "" if factor == 1 else "scale_off")
    fetch_count = 2 if result.status == "fail" else 1
    assert hub.log.bytes_served / fetch_count < words.nbytes / 6


@pytest.mark.parametrize("coverage", [1, 0.5])
def test_a_large_remote_weight_is_read_in_chunks(coverage, tmp_path, audit, serve, monkeypatch):
    source, original = build_pair(moe=False)
    name = f"{LAYER}.mlp.up_proj.weight_packed"
    source[0][name] = source[0][name].flip(0)
    sides = [serve(save_model(tmp_path / str(i), m)) for i, m in enumerate((source, original))]
    expected = audit(*sides, coverage=coverage)
    for module in ("sampled_weight", "audit.samples"):
        monkeypatch.setattr(f"hotslice.verify.{module}.CHUNK_VALUE_COUNT", 5000)
    assert audit(*sides, coverage=coverage) == expected
    assert list(list_problems(expected)) == [f"{LAYER}.mlp.up_proj.weight"]
