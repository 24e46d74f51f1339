"""Every benchmark behind docs/performance.md, each in a process of its own."""

import subprocess
import sys

BENCHMARKS = (
    "download",
    "s3",
    "recovery",
    "kernel",
    "verify",
    "reader",
    "weight_checker",
    "training",
    "prune_speed",
    "audit",
    "export",
    "scale",
    "interfaces",
)

for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n## {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
