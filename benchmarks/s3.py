"""The share of a 1 Gbit/s link that a fetch from S3 fills. It needs SeaweedFS's `weed` on PATH."""

import argparse

from benchmarks.harness import GBIT, NETWORK, create_scratch_directory, print_table
from testbed.checkpoints import sample_hot_experts, write_glm_pair
from testbed.project import Project
from testbed.s3 import serve_s3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--experts", type=int, default=64, help="of 21 MB each, in each of 2 layers"
    )
    expert_count = parser.parse_args().experts
    with create_scratch_directory() as directory, serve_s3(directory, **NETWORK) as s3:
        shape = {"layers": 2, "experts": expert_count, "hidden": 6144, "inner": 2048, "shards": 4}
        pair = write_glm_pair(directory / "model", **shape, reference=False)
        project = Project(
            directory / "project",
            s3.env,
            source=s3.upload_directory(pair.source, "model"),
            assignment=sample_hot_experts(pair, 0.5),
        )
        project.run("plan")
        s3.link_rate = GBIT
        s3.log.clear()
        project.run()
        size = project.read_json("report.json")["cost"]["source"]["bytes_wanted"]
        utilization, waste = size / s3.log.seconds / GBIT, s3.log.bytes_served / size - 1
        row = (size / 1e6, 100 * utilization, 100 * waste, len(s3.log))
    columns = ("MB", "% of link", "% waste", "requests")
    print_table("S3 at 1 Gbit/s, from the first byte of a weight to the last", columns, [row])


if __name__ == "__main__":
    main()
