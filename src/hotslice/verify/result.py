"""The result for one weight: a row of verification.tsv or audit.tsv."""

import msgspec

from hotslice.checkpoint.weight import ProjectionKey
from hotslice.verify.reasons import WORST_FIRST, Reason, Status


class VerificationResult(msgspec.Struct):
    layer: int | None = None
    expert: int | None = None  # None unless the weight belongs to a routed expert
    projection: str = ""
    format: str = "unknown"
    rows_compared: int = 0
    cosine: float | None = None
    relative_error: float | None = None
    status: Status = "unverified"
    reasons: list[Reason] = []  # worst first
    module: str = ""
    rows: int = 0
    columns: int = 0
    weights_compared: int = 0
    scale: float | None = None
    expected_error: float | None = None
    worst_row: int | None = None
    worst_row_excess: float | None = None
    max_abs_error: float | None = None
    mean_abs_error: float | None = None
    global_scale: float | None = None
    digest: str | None = None
    name: str = ""
    kind: str = "routed expert"
    weights_scanned: int = 0  # the values that had the reference-free checks
    weight_only: bool = False  # NVFP4 with no activation scale in use

    @property
    def reason(self) -> str:
        return " | ".join(map(str, self.reasons))

    @property
    def code(self) -> str:
        """The identifier of the worst reason, such as `scale_off`."""
        return self.reasons[0].code.name.lower() if self.reasons else ""

    @property
    def key(self) -> ProjectionKey | None:
        if self.layer is None or self.expert is None:
            return None
        return ProjectionKey(self.layer, self.expert, self.projection)

    def add_reason(self, reason: Reason | None) -> None:
        if reason:
            self.reasons.append(reason)
            self.reasons.sort(key=lambda entry: WORST_FIRST.index(entry.status))
            self.status = self.reasons[0].status

    def drop_repeated_reasons(self, known: list[Reason]) -> None:
        """Remove each reason, other than the `known` ones, that repeats a known cause."""
        causes = {reason[:2] for reason in known}
        self.reasons = [r for r in dict.fromkeys(self.reasons) if r in known or r[:2] not in causes]

    def mark_checked(self) -> None:
        """Record that every check has run, so that the weight passes unless it has a reason."""
        self.status = self.reasons[0].status if self.reasons else "pass"


class PartVerification(msgspec.Struct):
    """The results of one verify or audit job, and the device that computed them."""

    device: str
    findings: list[VerificationResult]
    fallback_reason: str | None = None  # why a GPU that is present was not used
