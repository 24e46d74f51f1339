"""Fetch only the hot experts of a mixture-of-experts checkpoint, and verify them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hotslice.errors import HotsliceError

if TYPE_CHECKING:
    from hotslice.live.checker import WeightChecker
    from hotslice.reader import Checkpoint
    from hotslice.training import load_training_checkpoint

__all__ = ["Checkpoint", "HotsliceError", "WeightChecker", "load_training_checkpoint"]

# These import torch, which takes seconds, so they load on first use.
_HOMES = {
    "Checkpoint": "hotslice.reader",
    "WeightChecker": "hotslice.live.checker",
    "load_training_checkpoint": "hotslice.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hotslice' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
