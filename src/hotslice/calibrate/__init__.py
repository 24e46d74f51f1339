"""Scoring experts on text, one decoder layer at a time."""
