"""The workflow's Python side: its config, its files, invalidation, and the stages."""
