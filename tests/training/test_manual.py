import re

import torch
from torch import nn

from tests.training.tiny import CONFIG, METADATA, save, write_configs


def test_every_example_runs(tmp_path, monkeypatch, pytestconfig, capsys):
    run = tmp_path / "runs" / "tiny"
    write_configs(run)
    (run / "train_progress.yaml").write_text("step: 40")
    vocab, width = METADATA["vocab_size"], CONFIG["width"]
    model = nn.Sequential(nn.Embedding(vocab, width), nn.Linear(width, vocab))
    save(run / "fsdp2_epoch_1", model.state_dict())
    monkeypatch.chdir(tmp_path)

    page = (pytestconfig.rootpath / "docs" / "training.md").read_text()
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)

    assert capsys.readouterr().out.startswith("tiny 40 torch.bfloat16\n")
    assert torch.equal(names["loaded"].model[0].weight, model[0].weight.bfloat16())
