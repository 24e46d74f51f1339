"""The pruned model: the selected experts, renumbered, and the rest of the model cut to match."""
