"""Backends that compute row statistics and value digests, on a CPU or a CUDA device."""
