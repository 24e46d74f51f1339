"""Measurements of hotslice beside its limits and its peers."""
