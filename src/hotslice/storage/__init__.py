"""Byte ranges from the Hub, a URL or a directory, and the store that keeps them."""
