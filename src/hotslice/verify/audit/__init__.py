"""Auditing every weight of a checkpoint: matching with a reference, planning, and running."""
