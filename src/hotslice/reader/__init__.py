"""Reading weights from Python."""

from hotslice.reader.checkpoint import Checkpoint

__all__ = ["Checkpoint"]
