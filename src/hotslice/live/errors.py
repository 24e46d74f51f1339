"""The error and the differences of a failed comparison."""

from collections.abc import Sequence
from typing import NamedTuple

from hotslice.errors import HotsliceError


class Difference(NamedTuple):
    """The figures are None where there are no two sets of values to subtract."""

    name: str  # its key in `checksums`
    tensors: tuple[str, ...]  # the model's own names for it
    note: str = ""
    max_abs_err: float | None = None
    mean_abs_err: float | None = None
    num_exceed: int | None = None

    def __str__(self) -> str:
        tensor_names = "" if self.tensors == (self.name,) else f" ({', '.join(self.tensors)})"
        details = [self.note] if self.note else []
        if self.num_exceed is not None:
            details.append(
                f"max_abs_err={self.max_abs_err:.6g} mean_abs_err={self.mean_abs_err:.6g} "
                f"num_exceed={self.num_exceed}"
            )
        return f"{self.name}{tensor_names}: {'; '.join(details)}"


class WeightMismatch(HotsliceError):
    """The model differs from its snapshot."""

    def __init__(self, message: str, differences: Sequence[Difference] = ()) -> None:
        super().__init__(message)
        self.differences = list(differences)
