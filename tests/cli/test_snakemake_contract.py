"""What hotslice relies on in Snakemake beyond its documented interfaces."""

import inspect
import subprocess
import sys

import snakemake_executor_plugin_slurm

from snakemake_logger_plugin_hotslice import SLURM_RUN_ID

SNAKEFILE = """
from hotslice.pipeline.console import list_scheduler_timers
rule all:
    shell: "true"
onsuccess:
    timers = list_scheduler_timers()
    print(len(timers))
    for timer in timers:
        timer.cancel()
"""


def test_the_schedulers_timers_are_found(tmp_path):
    (tmp_path / "Snakefile").write_text(SNAKEFILE)
    command = [sys.executable, "-m", "snakemake", "-c1", "--max-jobs-per-timespan", "100/1m"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=50)
    assert int(process.stdout) > 0


def test_the_slurm_executor_logs_its_run_id():
    assert f'logger.info(f"{SLURM_RUN_ID}' in inspect.getsource(snakemake_executor_plugin_slurm)
