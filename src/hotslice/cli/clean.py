"""`hotslice clean`: free the disk space that no results use."""

from pathlib import Path

from cyclopts import App

from hotslice.formatting import format_count
from hotslice.sizes import format_size

clean = App(
    name="clean",
    help_epilogue="""\
Examples:
  hotslice clean results
  rm -r results/experts results/pruned && hotslice clean results""",
)


@clean.default
def clean_directory(results: Path, /) -> None:
    """Free the disk space that no results use.

    Args:
        results: The directory that a run wrote.
    """
    from hotslice.pipeline.cleaning import clean_results
    from hotslice.pipeline.results import Results

    paths = Results(results.resolve())
    entry_count, size = clean_results(paths)
    print(f"Freed {format_size(size)}, with {format_count(entry_count, 'file')} of the store.")
    for model in paths.models:
        if model.staging.exists():
            print(f"Kept {model.staging}, from which the next run resumes. You may delete it.")
