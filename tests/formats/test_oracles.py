"""Values from each format's own library, kept beside the project."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from hotslice import Checkpoint
from testbed.project import ROOT
from testbed.stages import run_verification

ORACLES = ROOT.parent / "shared" / "oracles"
CASES = sorted(path.parent.name for path in ORACLES.glob("*/expected.safetensors"))

pytestmark = pytest.mark.skipif(not CASES, reason="no oracles beside the project")


def copy_checkpoint(case, stem, directory):
    directory.mkdir()
    shutil.copyfile(ORACLES / case / f"{stem}.safetensors", directory / "model.safetensors")
    if stem == "quantized":
        for config in (ORACLES / case).glob("*config.json"):
            shutil.copyfile(config, directory / config.name)
    return directory


@pytest.mark.parametrize("case", CASES)
def test_values_match_the_library_and_pass_against_the_original(case, tmp_path, serve):
    source = copy_checkpoint(case, "quantized", tmp_path / "source")
    original = copy_checkpoint(case, "original", tmp_path / "original")
    (expected,) = load_file(ORACLES / case / "expected.safetensors").values()

    for number, reference in enumerate((original, serve(original))):
        config = {"whole_tensors": 0}
        results = run_verification(tmp_path / str(number), source, reference, verify=config)
        assert {(f.status, f.reason) for f in results.values()} == {("pass", "")}

    checkpoint = Checkpoint(source)
    for layer, expert, name in results:
        values = checkpoint.get_expert(layer, expert, name, dtype=torch.float32)
        stacked = expected.ndim == 3
        assert torch.equal(
            values, expected[expert].T[name == "up_proj" :: 2] if stacked else expected
        )
