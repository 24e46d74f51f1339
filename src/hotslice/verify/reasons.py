"""Why a weight has a status other than `pass`."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Literal, NamedTuple

from hotslice.formatting import format_list

Status = Literal["fail", "warn", "unverified", "pass"]
WORST_FIRST: tuple[Status, ...] = ("fail", "warn", "unverified", "pass")


class ReasonCode(StrEnum):
    """Each value is the text in result files. Programs match on it, so it must not change."""

    NO_REFERENCE = "no reference"
    NOT_IN_REFERENCE = "not in the reference"
    REFERENCE_UNREADABLE = "reference unreadable"
    UNKNOWN_FORMAT = "unknown format"

    PROJECTION_MISSING = "projection missing"
    WEIGHT_MISSING = "weight missing"
    EXTRA_WEIGHT = "extra weight"
    MALFORMED = "tensor missing or misshapen"
    SHAPE_DIFFERS = "shape differs from the reference"
    TRANSPOSED = "transposed"
    ROUTER_UNMATCHED = "router rows match no expert of the reference"

    BAD_GLOBAL_SCALE = "bad global scale"
    NOT_FINITE = "NaN or infinite scales or values"
    BIAS_NOT_FINITE = "NaN or infinite bias"
    BLANK_DATA = "blank data"
    ROWS_BLANKED = "rows blanked"

    SCALE_OFF = "scale off"
    ROWS_DAMAGED = "rows damaged"
    UNRELATED = "another tensor altogether, or scrambled codes"
    GATE_UP_SWAPPED = "gate and up swapped"
    ERROR_TOO_LARGE = "error too large"
    EXCESS_ERROR = "more error than rounding explains"
    COSINE_TOO_LOW = "cosine too low"
    COARSE_QUANTIZATION = "coarse quantization"
    COARSE_SAMPLE = "coarse sample"
    SMOOTHED = "scale not checked"
    VALUES_DIFFER = "values differ"
    SHIFTED_BY_ONE = "shifted by one"
    BIAS_DIFFERS = "bias differs from the reference"
    ROUTER_BIAS_ROUNDED = "router bias rounded"

    FORMAT_DIFFERS = "format differs from the config"
    EXPERT_COUNT_DIFFERS = "expert count differs from the config"
    ACTIVATION_SCALE_MISSING = "activation scale missing"
    BAD_ACTIVATION_SCALE = "bad activation scale"
    GLOBAL_SCALES_DIFFER = "gate and up have different global scales"


class Reason(NamedTuple):
    status: Status
    code: ReasonCode
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}" if self.detail else str(self.code)


def get_worst_status(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=WORST_FIRST.index)


def format_rows(rows: Iterable[int]) -> str:
    rows = list(rows)
    return f"row{'s' if len(rows) > 1 else ''} {format_list(rows, 4)}"
