"""The margins of the verifier's tolerances on healthy weights: real Granite, in each format.

    python -m benchmarks.quantize_granite QUANTIZED
    python -m benchmarks.tolerances QUANTIZED

Every projection is verified in full, and on three bands of the default size for a remote reference.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.harness import create_scratch_directory, print_table
from hotslice.verify.result import VerificationResult
from testbed.stages import run_verification

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SETTINGS = [{"coverage": 1}, *({"coverage": 0.02, "seed": s, "whole_tensors": 0} for s in range(3))]


def iter_results(source: Path, original: Path) -> Iterator[VerificationResult]:
    with create_scratch_directory() as directory:
        for settings in SETTINGS:
            yield from run_verification(directory, source, original, verify=settings).values()


def summarize_margins(results: list[VerificationResult]) -> dict[str, float]:
    return {
        "projections": len(results) // len(SETTINGS),
        "fails": sum(result.status == "fail" for result in results),
        # Some formats are written for a subset of the experts.
        "warns": sum(r.status == "warn" and r.code != "expert_count_differs" for r in results),
        "cosine": min(result.cosine for result in results),
        "excess": max(r.relative_error / r.expected_error for r in results if r.expected_error),
        "row excess": max(result.worst_row_excess for result in results),
        "scale error": max(abs(result.scale - 1) for result in results),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("quantized", type=Path)
    parser.add_argument("--formats", nargs="*")
    arguments = parser.parse_args()
    original = Path(snapshot_download(GRANITE))
    rows = []
    for config in sorted(arguments.quantized.glob("*/config.json")):
        name = config.parent.name
        if arguments.formats and name not in arguments.formats:
            continue
        results = list(iter_results(config.parent, original))
        margins = summarize_margins(results)
        rows.append((name, *margins.values()))
        for result in [result for result in results if result.status == "fail"][:3]:
            print(name, result.name, result.reason)
    print_table("Worst healthy values", ("format", *margins), rows)


if __name__ == "__main__":
    main()
