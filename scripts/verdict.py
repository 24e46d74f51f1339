"""Turn the verdict into the exit status."""

from hotslice.errors import HotsliceError
from hotslice.files import read_json
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage


def main(job: Job) -> None:
    report = read_json(job.results.report)
    if report["verdict"] == "fail":
        raise HotsliceError(
            f"Verification failed for {report['counts']['fail']:,} of "
            f"{report['coverage']['projections']:,} projections; {job.results.verification} has "
            "each reason. Do not use these experts, unless the reference is the wrong model."
        )


if __name__ == "__main__":
    run_stage("verdict", main)
