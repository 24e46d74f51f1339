"""Checking the weights of a model that is in memory."""
