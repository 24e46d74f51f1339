"""The Snakefile's interface to the pipeline. Building the DAG writes nothing under `results`."""

import atexit
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from hotslice.errors import HotsliceError, format_error
from hotslice.files import read_json
from hotslice.pipeline.config import check_config_file, resolve_config
from hotslice.pipeline.config_snapshot import save_config
from hotslice.pipeline.console import get_console
from hotslice.pipeline.graph import STAGES, JobGraph
from hotslice.pipeline.invalidation import JobPlanner
from hotslice.pipeline.job_commands import JobCommands
from hotslice.pipeline.preloads import TARGETS_WITHOUT_KERNEL_SCRIPTS
from hotslice.pipeline.records import find_record
from hotslice.pipeline.results import JobId
from hotslice.pipeline.run import Invocation, create_token
from hotslice.pipeline.scheduling import SchedulingPolicy
from hotslice.pipeline.startup import check_results, lock_results, start_invocation

InputFunction = Callable[[Any], list[str]]


class Session:
    """Takes the Snakefile's globals. Snakemake also reads the Snakefile inside each cluster job."""

    def __init__(
        self, config: Mapping[str, Any], workflow: Any, checkpoints: Any, commands: JobCommands
    ) -> None:
        self._workflow, self._checkpoints, self._commands = workflow, checkpoints, commands
        self._is_main = workflow.is_main_process
        self._lock = None
        with _exit_on_error():
            for path in workflow.overwrite_configfiles:
                check_config_file(Path(path))
            self.run = resolve_config(config, Path(workflow.basedir))
            self.results = self.run.results
            if self._is_main:
                check_results(self.run)
            # Locked already, so that no other run changes what the DAG is built from.
            if self._is_main and not workflow.output_settings.dryrun and self.results.lock.exists():
                self._lock = lock_results(self.results)
        self.console = get_console()
        # `workflow.local_exec` cannot tell: it is true while rules are read, and inside a job.
        is_local = self._is_main and not workflow.nodes
        self.policy = SchedulingPolicy(
            self.run.config.download.connections,
            machine_cores=os.cpu_count() if is_local else None,
            allowed_cores=workflow.resource_settings.cores if is_local else None,
        )
        for name, limit in self.policy.get_resource_limits().items():
            workflow.register_resource(name, limit)

    def start(self) -> None:
        with _exit_on_error():
            self._lock = self._lock or lock_results(self.results)
            start_invocation(self._planner.graph)
            save_config(self.run)
        targets = self._planner.graph.invocation.targets
        if self.policy.machine_cores and targets - TARGETS_WITHOUT_KERNEL_SCRIPTS:
            self._commands.start_server("kernel")
        # After a checkpoint, Snakemake forgets that the output of an `--until` job is missing,
        # unless its rule counts as a target.
        until = self._workflow.dag_settings.until
        self._workflow.dag.targetrules |= {r for r in self._workflow.rules if r.name in until}
        self.console.start(self._planner)

    def get_record(self, stage: str, scope: str = "") -> str:
        """The output of a rule."""
        return str(self.results.get_record(JobId(stage, scope), "{token}"))

    def get_log(self, stage: str, scope: str = "") -> str:
        return str(self.results.get_log(JobId(stage, scope), "{token}"))

    def get_inputs(self, stage: str) -> InputFunction:
        """The records of the jobs that a job of `stage` waits for."""

        def list_records(wildcards: Any) -> list[str]:
            job = JobId(stage, wildcards.get("part") or wildcards.get("side") or "")
            with _exit_on_error():
                planner = self._planner.graph.get_planner(job)
                if self._is_main and planner and not self._planner.is_finished(planner):
                    token = self._planner.graph.invocation.token
                    getattr(self._checkpoints, planner.stage).get(token=token)
                return list(map(self._get_record_path, self._planner.list_prerequisites(job)))

        return list_records

    def get_target_inputs(self, target: str) -> InputFunction:
        def list_records(_: Any) -> list[str]:
            with _exit_on_error():
                jobs = self._planner.graph.list_target_jobs(target)
                return list(map(self._get_record_path, jobs))

        return list_records

    def get_command(self, script: str) -> str:
        path = Path(self._workflow.basedir, "scripts", f"{script}.py")
        return self._commands.format_command(path, self.results.root)

    def get_job_connections(self, wildcards: Any) -> int:
        is_planned = not self._is_main or self._planner.is_finished(JobId("manifest"))
        part_count = len(self._planner.graph.part_index.parts) if is_planned else 1
        return self.policy.get_job_connections(part_count)

    def get_workers(self, max_threads: int) -> Callable[..., int]:
        """The threads that a job runs, unless the user has set them."""
        limits = max_threads, self._workflow.resource_settings.max_threads
        return lambda wildcards, threads: threads or self.policy.get_worker_count(*limits)

    @cached_property
    def _planner(self) -> JobPlanner:
        """Snakemake sets `dag_settings` after it has read the rules.

        Every rule but the targets has a wildcard, so only a target can be requested.
        """
        if not self._is_main:
            return JobPlanner(JobGraph(self.run, read_json(self.results.invocation, Invocation)))
        settings = self._workflow.dag_settings
        forced = STAGES if settings.forceall else map(str, settings.forcerun)
        targets = frozenset(map(str, settings.targets)) or frozenset({"all"})
        invocation = Invocation(create_token(), targets, frozenset(forced))
        self.console.planner = planner = JobPlanner(JobGraph(self.run, invocation))
        if self._workflow.output_settings.dryrun:  # A dry run calls no hook.
            atexit.register(self.console.print_dry_run_hint)
        return planner

    def _get_record_path(self, job: JobId) -> str:
        if not self._is_main and (found := find_record(self.results, job)):
            return str(found[0])
        return str(self._planner.get_record_path(job))


@contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except (HotsliceError, OSError) as error:
        get_console().abort(format_error(error))
