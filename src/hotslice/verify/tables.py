"""The columns and rows of verification.tsv and audit.tsv."""

from collections.abc import Iterable, Iterator, Sequence

from hotslice.verify.result import VerificationResult

VERIFICATION_COLUMNS = (
    *("layer", "expert", "projection", "format", "rows_compared", "cosine", "relative_error"),
    *("status", "reason", "module", "rows", "columns", "weights_compared", "scale"),
    *("expected_error", "worst_row", "worst_row_excess", "max_abs_error", "mean_abs_error"),
    *("global_scale", "digest"),
)
AUDIT_COLUMNS = (
    *("name", "format", "status", "reason", "code", "kind", "layer", "expert", "module"),
    *("rows", "columns", "rows_compared", "weights_scanned", "weights_compared", "cosine"),
    *("relative_error", "expected_error", "scale", "worst_row", "worst_row_excess"),
    "max_abs_error",
)


def iter_rows(results: Iterable[VerificationResult], columns: Sequence[str]) -> Iterator[list]:
    return ([getattr(result, column) for column in columns] for result in results)
