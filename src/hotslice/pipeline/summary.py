"""The summary of a command, from the lines that its jobs left in their records."""

from hotslice.pipeline.graph import TARGETS
from hotslice.pipeline.invalidation import JobPlanner
from hotslice.pipeline.model_status import describe_outdated_model
from hotslice.pipeline.records import SummaryLines, find_record
from hotslice.pipeline.results import JobId


def build_summary(planner: JobPlanner) -> SummaryLines:
    graph, results = planner.graph, planner.graph.run.results
    targets = (target for target in TARGETS if target in graph.invocation.targets)
    jobs = dict.fromkeys(job for target in targets for job in graph.list_target_jobs(target))
    finished = list(filter(planner.is_finished, jobs))
    records = [found[1] for job in finished if (found := find_record(results, job))]
    lines = [line for record in records for line in record.summary]
    if any(record.shared_outputs for record in records):
        lines.append(("Report", str(results.page)))
    if JobId("report") in finished:
        if outdated := describe_outdated_model(results):
            lines.append(("Outdated", outdated))
        lines.append(("Results", str(results.root)))
    return lines
