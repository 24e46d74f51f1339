import math

from hypothesis import given, settings
from hypothesis import strategies as st

from hotslice.report.distributions import compute_distributions
from hotslice.verify.result import VerificationResult

ERRORS = st.floats(1e-40, 1e40) | st.sampled_from([0.0, 0.095, math.inf, math.nan, None])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(ERRORS, st.sampled_from(["pass", "fail"])), min_size=1))
def test_each_compared_projection_is_counted_once(measured):
    findings = [
        VerificationResult(0, expert, "up_proj", "nvfp4", 1, 1.0, error, status)
        for expert, (error, status) in enumerate(measured)
    ]
    (found,) = compute_distributions(findings)
    binned = [status for error, status in measured if error and math.isfinite(error)]
    assert (sum(found.passed), sum(found.failed)) == (binned.count("pass"), binned.count("fail"))
    assert found.exact + found.unbounded + len(binned) == found.compared == len(findings)


def test_an_outlier_makes_the_bins_logarithmic():
    errors = (0.001, 0.0011, 0.11, 10.0)
    (found,) = compute_distributions(
        [VerificationResult(0, 0, "up_proj", "fp8", 1, 1.0, e, "pass") for e in errors]
    )
    assert found.logarithmic
    assert {bin_: count for bin_, count in enumerate(found.passed) if count} == {0: 2, 20: 1, 39: 1}
