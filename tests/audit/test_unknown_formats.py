"""A weight that cannot be decoded is still compared with a reference in the same format."""

import torch

from testbed.checkpoints import save_checkpoint

EXPERTS = "model.layers.0.mlp.experts"


def test_other_bytes_warn_and_another_bias_fails(audit, tmp_path):
    stored = {"weight": torch.eye(128), "novel_scale": torch.ones(8), "bias": torch.ones(128)}
    tensors = {f"{EXPERTS}.{e}.up_proj.{r}": t.clone() for e in range(3) for r, t in stored.items()}
    original = save_checkpoint(tmp_path / "original", tensors)
    tensors[f"{EXPERTS}.1.up_proj.novel_scale"] *= 2
    tensors[f"{EXPERTS}.2.up_proj.bias"] *= 2
    results = audit(save_checkpoint(tmp_path / "source", tensors), original).values()
    assert [(result.status, result.code) for result in results] == [
        ("pass", ""),
        ("warn", "values_differ"),
        ("fail", "bias_differs"),
    ]
