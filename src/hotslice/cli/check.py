"""`hotslice check`: are the results still what was fetched?"""

from collections import Counter
from pathlib import Path

from cyclopts import App

from hotslice.errors import HotsliceError, escape_unprintable
from hotslice.formatting import format_count

_REMEDIES = {
    "damaged": "Run the same workflow command again; it fetches and writes only what is affected.",
    "modified": "If you did not mean to modify a file, move it away and run the workflow again.",
    "unexpected": "A loader would use a file that hotslice did not write; move it away.",
    "out of date": "Run the `pruned` target to replace the model.",
}
_REMEDIES["missing"] = _REMEDIES["damaged"]

check = App(name="check", help_epilogue="Example:\n  hotslice check results")


@check.default
def check_directory(results: Path, /) -> None:
    """Check results against their checksums.

    Args:
        results: The directory that holds SHA256SUMS.
    """
    from hotslice.pipeline.integrity import check_results_directory

    states = check_results_directory(results)
    faults = {name: state for name, state in states.items() if state}
    for name, state in faults.items():
        print(f"{state}: {escape_unprintable(name)}")
    if faults:
        counts = Counter(faults.values())
        found = ", ".join(f"{count:,} {state}" for state, count in counts.items())
        remedies = " ".join(dict.fromkeys(_REMEDIES[state] for state in counts))
        raise HotsliceError(f"Checked {format_count(len(states), 'file')}: {found}. {remedies}")
    print(f"All {format_count(len(states), 'file')} match their checksums.")
