import logging
from types import SimpleNamespace

import pytest
from snakemake_interface_logger_plugins.common import LogEvent

from hotslice.pipeline.console import get_console
from snakemake_logger_plugin_hotslice import LogHandler


@pytest.fixture
def replay(capsys):
    """Sends records to the plugin as a running workflow would, and returns its output."""

    def replay_records(*records):
        handler = LogHandler(SimpleNamespace(quiet=None), None)
        started = (logging.INFO, "started", {"event": LogEvent.WORKFLOW_STARTED})
        for level, message, fields in (started, *records):
            handler.handle(logging.makeLogRecord({"levelno": level, "msg": message} | fields))
        handler.close()
        handler.close()
        return capsys.readouterr().err

    get_console.cache_clear()
    yield replay_records
    get_console.cache_clear()


def test_only_stages_warnings_and_the_slurm_run_id_are_shown(replay):
    job = (logging.INFO, "rule download", {"event": LogEvent.JOB_INFO, "rule_name": "download"})
    output = replay(
        (logging.INFO, "SLURM run ID: 12-ab", {}),
        *(job, job),
        (logging.INFO, "Select jobs to execute...", {}),
        (logging.WARNING, "No SLURM account given", {}),
    )
    assert output == "SLURM run ID: 12-ab\nDownloading...\nNo SLURM account given\n"


def test_a_full_disk_in_snakemake_gets_no_traceback(replay):
    message = 'Traceback:\n  File "dag.py"\nOSError: [Errno 28] No space left on device\n'
    output = replay((logging.ERROR, message, {"event": LogEvent.ERROR, "exception": "OSError"}))
    assert output.strip().startswith("hotslice: ") and "\n" not in output.strip()
    assert "No space left" in output


def test_a_killed_job_gets_one_message_with_its_log(replay):
    fields = {"rule_name": "verify", "rule_msg": "OUT_OF_MEMORY", "log": ["logs/a.log"]}
    failure = (logging.ERROR, "Error in rule", fields | {"event": LogEvent.JOB_ERROR})
    output = replay(failure, failure, (logging.ERROR, "Exiting because a job failed", {}))
    assert output.count("hotslice: ") == 1
    assert all(text in output for text in ("verify:mem_mb", "logs/a.log", "OUT_OF_MEMORY"))
