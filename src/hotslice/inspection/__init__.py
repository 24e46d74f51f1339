"""What a checkpoint holds beside what it declares, and how transformers would load it."""
