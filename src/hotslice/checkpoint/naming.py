"""Parsing the names of routed experts' tensors."""

import re
from functools import lru_cache
from typing import NamedTuple

from hotslice.checkpoint.families import (
    ATTENTION,
    INNER_MODULES,
    OTHER_STACKS,
    SHARED_EXPERT,
    STEMS,
)

_BLOCK = re.compile(r"((?:[^.]*\.)*?)(\d{1,6})(?:\.(.*))?", re.ASCII | re.DOTALL)
_STEM = re.compile(rf"({'|'.join(sorted(STEMS, reverse=True))})(?:[._](.*))?", re.DOTALL)


class Block(NamedTuple):
    """A module within a numbered layer, such as `model.layers.3.mlp`."""

    name: str
    tower: str  # the prefix of its list of layers: `model.layers.`
    number: int
    path: str  # within the layer: `mlp`

    @property
    def is_mtp(self) -> bool:
        return "mtp" in self.tower


class Member(NamedTuple):
    """One tensor of routed experts."""

    block: Block
    expert: int | None  # None if it is stacked along its first axis
    tail: str  # `gate_proj.weight_scale`, `gate_up_proj_blocks`
    is_slice: bool = False  # cut from a stack, and named `<stack>.<expert>`


def parse_member(name: str) -> Member | None:
    """None unless `name` has the form of a routed expert's tensor."""
    head, suffix = split_expert_name(name)
    block = parse_expert_block(head)
    return Member(block, *parse_suffix(suffix)) if block else None


def split_expert_name(name: str) -> tuple[str, str]:
    """The experts' block and what follows its container; two empty strings for other names."""
    head, found, suffix = name.partition(".experts.")
    if found:
        return head, suffix
    match = next(filter(None, (pattern.fullmatch(name) for pattern in OTHER_STACKS)), None)
    return (match[1], match[2]) if match else ("", "")


@lru_cache(maxsize=4096)
def parse_expert_block(name: str) -> Block | None:
    """None for a module of shared or attention experts."""
    block = parse_block(name)
    if block is None or SHARED_EXPERT.search(name) or ATTENTION.search(block.path):
        return None
    return block


@lru_cache(maxsize=1 << 15)
def parse_suffix(suffix: str) -> tuple[int | None, str, bool]:
    """A Member's `expert`, `tail` and `is_slice`."""
    first, _, rest = suffix.partition(".")
    if _is_id(first):
        return int(first), rest, False
    suffix = rest if first in INNER_MODULES else suffix
    stack, _, last = suffix.rpartition(".")
    return (int(last), stack, True) if _is_id(last) else (None, suffix, False)


@lru_cache(maxsize=4096)
def parse_block(name: str) -> Block | None:
    """Find the layer in any module's or tensor's name."""
    match = _BLOCK.fullmatch(name)
    return Block(name, match[1], int(match[2]), match[3] or "") if match else None


@lru_cache(maxsize=1024)
def parse_tail(tail: str) -> tuple[str, str]:
    """The projection's stem, and the tensor's role in that projection."""
    stem, role = match.groups() if (match := _STEM.fullmatch(tail)) else tail.partition(".")[::2]
    return stem, {"scale_inv": "weight_scale_inv"}.get(role, role) or "weight"


def parse_member_tail(name: str) -> tuple[str, str]:
    """The stem and the role in the full name of a routed expert's tensor."""
    return parse_tail(parse_suffix(split_expert_name(name)[1])[1])


def format_projection_name(layer: int, expert: int, projection: str) -> str:
    """The name of a projection that is the same in every family."""
    return f"layers.{layer}.experts.{expert}.{projection}"


def _is_id(text: str) -> bool:
    return len(text) <= 6 and text.isascii() and text.isdecimal()
