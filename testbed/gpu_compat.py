"""Lets `make test-gpu` and `make bench-gpu` run on a GPU image, with its Python 3.12."""

import atexit
import mmap
import os
import shutil
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path


class _TrackingMmap(mmap.mmap):
    """Without `trackfd`, each mapping holds a file descriptor."""

    def __new__(cls, *args, trackfd=True, **kwargs):
        return super().__new__(cls, *args, **kwargs)


def prepare_interpreter() -> None:
    """Add what hotslice uses of Python 3.13, and its metadata if it is not installed."""
    if sys.version_info < (3, 13):
        mmap.mmap = _TrackingMmap
        os.process_cpu_count = lambda: len(os.sched_getaffinity(0))
    if not any(metadata.distributions(name="hotslice")):
        project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())[
            "project"
        ]
        dist_info = Path(tempfile.mkdtemp(), "hotslice.dist-info")
        atexit.register(shutil.rmtree, dist_info.parent)
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(f"Name: hotslice\nVersion: {project['version']}\n")
        sys.path.append(str(dist_info.parent))
