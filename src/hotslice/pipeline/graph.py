"""The jobs of one command, and what each depends on."""

from collections.abc import Callable
from functools import cached_property

from hotslice.files import read_json
from hotslice.pipeline.dependencies import audit, export, fetch, pruned, scores
from hotslice.pipeline.dependencies.inputs import JobInputs
from hotslice.pipeline.parts import PartIndex, plan_samplings
from hotslice.pipeline.results import JobId
from hotslice.pipeline.run import Invocation, Run
from hotslice.verify.seeding import Sampling

STAGES = fetch.STAGES | pruned.STAGES | export.STAGES | audit.STAGES | scores.STAGES
# In the order of their summaries: what was made, then what was checked.
TARGETS: dict[str, Callable[["JobGraph"], list[JobId]]] = {
    **pruned.TARGETS,
    **export.TARGETS,
    **scores.TARGETS,
    **fetch.TARGETS,
    **audit.TARGETS,
}


class JobGraph:
    def __init__(self, run: Run, invocation: Invocation) -> None:
        self.run, self.config, self.invocation = run, run.config, invocation
        self.is_pruning = "pruned" in invocation.targets
        self.is_releasing = self.is_pruning and not run.config.pruned.keep_experts

    def describe(self, job: JobId) -> JobInputs:
        return STAGES[job.stage].describe(self, job.scope)

    def get_planner(self, job: JobId) -> JobId | None:
        """The job that must finish before this one can be described."""
        return STAGES[job.stage].planner

    def list_target_jobs(self, target: str) -> list[JobId]:
        return TARGETS[target](self)

    def list_part_jobs(self, stage: str) -> list[JobId]:
        return [JobId(stage, part) for part in self.part_index.parts]

    @cached_property
    def part_index(self) -> PartIndex:
        return read_json(self.run.results.part_index, PartIndex)

    @cached_property
    def samplings(self) -> dict[str, Sampling]:
        return plan_samplings(self.run, self.part_index)
