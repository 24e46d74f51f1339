"""Verifying weights: sampling, statistics, tolerances, and the audit of a whole checkpoint."""
