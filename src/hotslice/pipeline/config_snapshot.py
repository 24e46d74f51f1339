"""The resolved config of the last run, saved so that the run can be repeated."""

from pathlib import Path

import msgspec

from hotslice.pipeline.registry import FileRegistry
from hotslice.pipeline.run import Run

FILE_NAME = "config.yaml"
_HEADER = b"# The last run's config. `hotslice run` and `snakemake --configfile` accept it.\n"


def save_config(run: Run) -> Path:
    """Write it into `results`; or into `results/state`, if the user has a file of that name."""
    config = run.config
    if run.is_demo:
        config = msgspec.structs.replace(config, source=None, reference=None, assignment=None)
    content = _HEADER + msgspec.yaml.encode(config)
    registry, path = FileRegistry(run.results), run.results.root / FILE_NAME
    if path.exists(follow_symlinks=False) and not registry.is_unmodified(path):
        path = run.results.state / FILE_NAME
    if not (path.is_file() and path.read_bytes() == content):
        registry.write_file(path, content)
    return path
