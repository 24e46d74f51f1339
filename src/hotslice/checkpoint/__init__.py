"""What a checkpoint holds: its index, its headers, and the experts that they describe."""
