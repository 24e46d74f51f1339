"""Temporary tensors of one layer: in device memory up to a limit, and in files beyond it."""

import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Self

import torch

# Returns the same values on every call. A file is mapped anew, so its pages leave with the result.
OpenTensor = Callable[[], torch.Tensor]


class Scratch:
    def __init__(self, directory: Path, device: torch.device, memory_limit: int) -> None:
        self._directory, self._device, self._available = directory, device, memory_limit
        self._file_count = 0

    def allocate_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> OpenTensor:
        """The values are undefined until they are written."""
        count = math.prod(shape)
        if (size := count * dtype.itemsize) <= self._available:
            self._available -= size
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            return lambda: tensor
        self._directory.mkdir(parents=True, exist_ok=True)
        self._file_count += 1
        path = self._directory / str(self._file_count)
        with path.open("wb") as file:
            # Writing to a sparse mapping on a full disk would raise SIGBUS instead of OSError.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
        return lambda: torch.from_file(str(path), shared=True, size=count, dtype=dtype).view(shape)

    def save_tensor(self, tensor: torch.Tensor) -> OpenTensor:
        """The result returns the saved values on the compute device."""
        open_tensor = self.allocate_tensor(tuple(tensor.shape), tensor.dtype)
        open_tensor().copy_(tensor)
        return lambda: open_tensor().to(self._device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)
