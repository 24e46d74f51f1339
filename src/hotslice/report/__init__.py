"""Presenting a run: checksums, the report, and what the terminal shows."""
