import pytest
import torch

from hotslice.calibrate.devices import choose_compute_settings
from testbed.checkpoints import write_glm_pair
from testbed.tiny_models import save_tiny_model
from tests.calibrate.harness import (
    DATASET,
    SMALL_CPU,
    compute_expected_loss,
    compute_expected_scores,
    run_calibration,
    select_best,
    tabulate_scores,
)

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]
SMALL_CUDA = SMALL_CPU._replace(device=torch.device("cuda"))


@pytest.mark.parametrize("scratch_memory", [0, 1 << 30])
@pytest.mark.parametrize("model_type", ["glm4_moe", "gpt_oss"])
def test_float32_matches_the_whole_model(model_type, scratch_memory, tmp_path):
    model = save_tiny_model(model_type, tmp_path / "model")
    compute = SMALL_CUDA._replace(scratch_memory=scratch_memory)
    result = run_calibration(tmp_path / "model", tmp_path, compute=compute, selection={"keep": 4})
    expected = compute_expected_scores(model)
    torch.testing.assert_close(tabulate_scores(result.scores), expected, rtol=0.01, atol=0)
    kept = select_best(result.scores, result.summary.field, 4)
    kl = compute_expected_loss(model, kept, DATASET.held_out["legal"])[2]
    assert result.summary.loss.kl == pytest.approx(kl, rel=0.02)


def test_nvfp4_in_the_default_dtype_is_close_to_the_cpu(tmp_path):
    source = write_glm_pair(tmp_path / "pair", reference=False).source
    actual, expected = (
        run_calibration(source, tmp_path / name, compute=compute, selection={"keep": 4})
        for name, compute in (("cuda", choose_compute_settings("auto")), ("cpu", SMALL_CPU))
    )
    assert actual.summary.device == "cuda"
    ratios = tabulate_scores(actual.scores) / tabulate_scores(expected.scores)
    assert (ratios[..., 2] - 1).abs().nanmedian() < 0.01
    assert actual.summary.loss.perplexity_before == pytest.approx(
        expected.summary.loss.perplexity_before, rel=0.01
    )
