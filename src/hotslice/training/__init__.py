"""Load a `torch.distributed.checkpoint` save into a plain model, in one process."""

from hotslice.training.loader import TrainingCheckpoint, load_training_checkpoint

__all__ = ["TrainingCheckpoint", "load_training_checkpoint"]
