"""How jobs share the connections, the cores and the disk. All of that policy is here.

Jobs that fetch mostly wait, so they claim the resource `fetchers` instead of cores. Snakemake
starts no job while all its cores are claimed, so locally, jobs that compute claim `workers`.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from hotslice.storage.semaphore import ConnectionSemaphore

# One job keeps this many connections and cores busy.
JOB_CONNECTIONS, JOB_CORES = 16, 2
# With even shares, jobs would end together, and nothing would be verified until then.
FIRST_JOB_SHARE_FACTOR = 1.5
# The remaining connections go to the next job, and keep the link busy until it has opened more.
MAX_JOB_SHARE = 13 / 16
CLUSTER_FETCHERS = 4
# How many parts may be on disk twice, fetched and as shards, under `keep_experts: false`.
PARTS_IN_FLIGHT = 2


@dataclass(frozen=True)
class SchedulingPolicy:
    connections: int
    machine_cores: int | None  # None on a cluster
    allowed_cores: int | None  # `--cores`; None on a cluster

    def get_resource_limits(self) -> dict[str, int]:
        limits = {"fetchers": self._count_fetchers(), "writers": PARTS_IN_FLIGHT}
        if self.allowed_cores:
            # A job starts up on one core. With the whole machine allowed, a second fills the rest.
            factor = 2 if self.allowed_cores == self.machine_cores else 1
            limits["workers"] = self.allowed_cores * factor
        return limits

    def get_job_connections(self, part_count: int) -> int:
        if self.machine_cores is None:
            return self.connections // min(self._count_fetchers(), part_count)
        if part_count == 1:
            return self.connections
        job_count = min(self._count_fetchers() - 1, part_count)
        return math.ceil(self.connections * min(FIRST_JOB_SHARE_FACTOR / job_count, MAX_JOB_SHARE))

    def get_claimed_threads(self, max_threads: int) -> int:
        """What a job that computes asks Snakemake for."""
        return 0 if self.allowed_cores else max_threads

    def get_worker_count(self, *limits: int | None) -> int:
        return min(filter(None, (*limits, self.allowed_cores)))

    def _count_fetchers(self) -> int:
        """The jobs that hold connections and, on one machine, one more that waits for some."""
        if self.machine_cores is None:
            return min(CLUSTER_FETCHERS, self.connections)
        by_connections = math.ceil(self.connections / JOB_CONNECTIONS)
        return min(by_connections, math.ceil(self.machine_cores / JOB_CORES)) + 1


def create_semaphore(state_directory: Path, total: int, job_share: int) -> ConnectionSemaphore:
    """Jobs on one machine hand connections to each other; on a cluster each keeps its share."""
    return ConnectionSemaphore(state_directory / "slots" / os.uname().nodename, total, job_share)
