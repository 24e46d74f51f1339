"""The loopback Hub and the synthetic checkpoints that tests and benchmarks share."""
