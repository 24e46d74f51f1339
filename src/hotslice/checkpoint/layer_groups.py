"""Dividing consecutive layers into parts, each of which is one job's work."""

from collections.abc import Mapping

# With many parts, one is processed while the next is fetched, and only the last adds time.
AUTO_PART_COUNT, MIN_AUTO_PART_SIZE = 16, 10**9
# With very small experts a part's work follows their number, not their bytes.
MAX_PART_EXPERTS = 2048


def format_part_name(first_layer: int, last_layer: int) -> str:
    return f"layers-{first_layer:03}-{last_layer:03}"


def group_layers(
    sizes: Mapping[int, int],
    part_size: int | None,
    *,
    max_auto_size: int,
    expert_counts: Mapping[int, int] | None = None,
) -> dict[str, list[int]]:
    """The layers of each part, by name. Sizes are in bytes; `part_size` is None for `auto`."""
    if part_size is None:
        share = sum(sizes.values()) // AUTO_PART_COUNT
        part_size = min(max(share, MIN_AUTO_PART_SIZE), max_auto_size)
    groups: list[list[int]] = [[]]
    size = expert_count = 0
    for layer in sorted(sizes):
        groups[-1].append(layer)
        size += sizes[layer]
        expert_count += expert_counts[layer] if expert_counts else 0
        if size >= part_size or expert_count >= MAX_PART_EXPERTS:
            groups.append([])
            size = expert_count = 0
    return {format_part_name(group[0], group[-1]): group for group in groups if group}
