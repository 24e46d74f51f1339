"""A transformers model on the meta device. All use of transformers internals is in here."""
