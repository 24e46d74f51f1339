"""Working through a large tensor a piece at a time."""

from collections.abc import Iterator

import torch


def iter_chunks(tensor: torch.Tensor, size: int) -> Iterator[torch.Tensor]:
    """Views of up to `size` elements, in row-major order. The cuts depend on the shape alone."""
    if tensor.numel() > size:
        if rows := size // tensor[0].numel():
            yield from tensor.split(rows)
        else:
            for row in tensor:
                yield from iter_chunks(row, size)
    elif tensor.numel():
        yield tensor
