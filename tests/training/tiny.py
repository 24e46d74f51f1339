"""A small language model, and run directories that hold it."""

import warnings

import torch
import torch.distributed.checkpoint as dcp
import yaml
from torch import nn

CONFIG = {"run_name": "tiny", "fwd_bwd_dtype": "bf16", "width": 6, "layers": 2}
METADATA = {"vocab_size": 11, "max_seq_len": 16}
TOKENS = torch.tensor([[1, 4, 10, 0, 7]])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 9)
        self.down = nn.Linear(9, width)
        self.gain = nn.Parameter(torch.rand(1))  # One row, so the second rank's shard is empty.
        self.register_buffer("shift", torch.rand(width))

    def forward(self, hidden):
        return hidden + self.gain * self.down(self.up(hidden).relu()) + self.shift.to(hidden.dtype)


class Tiny(nn.Module):
    def __init__(self, config, metadata):
        super().__init__()
        self.embed = nn.Embedding(metadata["vocab_size"], config["width"])
        self.blocks = nn.Sequential(*(Block(config["width"]) for _ in range(config["layers"])))
        self.head = nn.Linear(config["width"], metadata["vocab_size"], bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.arange(16.0) / 7, persistent=False)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        hidden = hidden + self.positions[: tokens.shape[1], None].to(hidden.dtype)
        return self.head(self.blocks(hidden))


def save(directory, state, **others):
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"model": state, **others}, checkpoint_id=directory, no_dist=True)
    return directory


def write_configs(directory, config=CONFIG, metadata=METADATA):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "all_config.yaml").write_text(yaml.safe_dump(config))
    (directory / "train_metadata.yaml").write_text(yaml.safe_dump(metadata))


def write_tokenizer(directory, size):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(size)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    return tokenizer


def has_same_state(left, right):
    left, right = left.state_dict(), right.state_dict()
    return left.keys() == right.keys() and all(torch.equal(left[k], right[k]) for k in left)
