"""Turn an audit's verdict into the exit status."""

from hotslice.errors import HotsliceError
from hotslice.files import read_json
from hotslice.pipeline.dependencies.audit import AuditPaths
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage


def main(job: Job) -> None:
    subject = job.id.scope
    if names := read_json(AuditPaths(job.results).get_failures(subject), list[str]):
        remedy = "Do not use this checkpoint" if subject == "source" else "Use another source"
        withheld = "" if subject == "source" else f", so {subject}/ was not written"
        raise HotsliceError(
            f"The audit failed for {len(names):,} of the weights{withheld}. The first is "
            f"{names[0]:.200}, and {job.results.audit} has each reason. {remedy}, unless the "
            "reference is the wrong model."
        )


if __name__ == "__main__":
    run_stage("audit_verdict", main)
