import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_triton_kernels_compile_ahead_of_time(capability, pytestconfig):
    # Together these layouts use every element width and every optional array.
    layouts = ["nvfp4-smoothed", "int4-reordered", "fp8-block", "f16", "f32"]
    output = subprocess.check_output(
        [sys.executable, "-m", "testbed.gpu_compile", str(capability), *layouts],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        text=True,
    )
    names, targets, sizes = zip(*map(str.split, output.splitlines()), strict=True)
    assert names == ("process_rows", "sum_blocks") * len(layouts)
    assert set(targets) == {f"sm_{capability}"}
    assert min(map(int, sizes)) > 1000
