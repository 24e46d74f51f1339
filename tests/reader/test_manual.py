"""The examples in the README and in docs/library.md, on a tiny Granite behind the loopback Hub."""

import os
import re
import subprocess
import sys

import torch

from hotslice.demo import write_demo
from testbed.checkpoints import save_checkpoint
from testbed.project import ROOT
from testbed.stages import run_verification


def test_the_examples_run(hub, tmp_path):
    block = "model.layers.3.block_sparse_moe"
    tensors = {
        f"{block}.input_linear.weight": torch.randn(32, 16, 24),
        f"{block}.output_linear.weight": torch.randn(32, 24, 8),
        "model.norm.weight": torch.ones(24),
    }
    granite = save_checkpoint(tmp_path / "granite", tensors)
    hub.publish("ibm-granite/granite-3.1-1b-a400m-instruct", granite)
    write_demo(tmp_path / "demo")
    run_verification(tmp_path / "results" / "demo", tmp_path / "demo" / "source", None)

    pages = "".join((ROOT / name).read_text() for name in ("README.md", "docs/library.md"))
    code = "".join(re.findall(r"```python\n(.*?)```", pages, re.S))
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | hub.env, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    assert b"3 3 up torch.Size([8, 24])" in done.stdout


def test_importing_hotslice_loads_neither_torch_nor_snakemake():
    code = "import hotslice, sys; sys.exit(bool({'torch', 'snakemake'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
