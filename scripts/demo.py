"""Write the small model that the workflow runs on when it has no source."""

import tempfile
from pathlib import Path

from hotslice.demo import write_demo
from hotslice.pipeline.job import Job
from hotslice.pipeline.script import run_stage


def main(job: Job) -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_demo(Path(directory))
        for path in filter(Path.is_file, Path(directory).rglob("*")):
            job.write(job.results.demo / path.relative_to(directory), path.read_bytes())


if __name__ == "__main__":
    run_stage("demo", main)
