"""Taking over a `results` directory for one command."""

import shutil
from io import FileIO

from hotslice.errors import HotsliceError
from hotslice.files import read_json, write_json
from hotslice.pipeline.graph import JobGraph
from hotslice.pipeline.migration import migrate_results
from hotslice.pipeline.registry import FileRegistry
from hotslice.pipeline.results import Results
from hotslice.pipeline.run import Run
from hotslice.storage.semaphore import try_lock


def check_results(run: Run) -> None:
    """Refuse a directory that holds other data under hotslice's names. It writes nothing."""
    results = run.results
    if results.run.exists():
        if run.is_demo and not read_json(results.run)["is_demo"]:
            raise HotsliceError(
                f"{results.root} holds a real run, which the demo would replace. "
                "Add `source` to the config, or choose another `results`."
            )
        return
    candidates = (
        *results.reserved_paths,
        *(path for path in results.state.glob("[!.]*") if path != results.lock),
    )
    if path := next((path for path in candidates if path.exists(follow_symlinks=False)), None):
        raise HotsliceError(
            f"A run would overwrite {path}, and has no record of writing it. "
            "Move it away, or choose another `results`."
        )


def lock_results(results: Results) -> FileIO:
    """The lock ends with the returned file, or with the process."""
    results.state.mkdir(parents=True, exist_ok=True)
    if lock := try_lock(results.lock):
        return lock
    raise HotsliceError(
        f"Another run is using {results.root}. Wait for it, or choose another `results`."
    )


def start_invocation(graph: JobGraph) -> None:
    """Write what the jobs read. The caller holds the lock."""
    results = graph.run.results
    write_json(results.run, graph.run, indent=True)
    write_json(results.invocation, graph.invocation)
    migrate_results(graph)
    FileRegistry(results).compact()
    results.errors.unlink(missing_ok=True)
    shutil.rmtree(results.progress, ignore_errors=True)
