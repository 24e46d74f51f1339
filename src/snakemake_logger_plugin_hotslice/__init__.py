"""`--logger hotslice`: one line per stage in place of Snakemake's output for each job.

Every Snakemake in the environment imports this package, so it imports hotslice only when used.
"""

import logging

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

# The Slurm executor logs this with no event type. `squeue --name` and `scancel --name` take the id.
SLURM_RUN_ID = "SLURM run ID"

STAGE_DESCRIPTIONS = {
    "index": "Reading the index",
    "headers": "Reading the headers",
    "select": "Selecting experts",
    "download": "Downloading",
    "sample": "Fetching rows of the reference",
    "verify": "Verifying",
    "calibrate": "Scoring experts on the text",
    "audit_plan": "Matching weights",
    "audit_part": "Auditing",
    "audit_pruned": "Auditing",
    "save_regions": "Saving regions",
    "fetch_trunk": "Fetching the rest of the model",
    "export_part": "Writing the model",
    "index_export_sources": "Reading the other checkpoints' headers",
    "design_export": "Planning the model",
    "write_exported": "Writing the model",
    "audit_exported": "Auditing",
}


class LogHandler(LogHandlerBase):
    writes_to_stream = has_filter = has_formatter = True
    writes_to_file = needs_rulegraph = False

    def __post_init__(self) -> None:
        from hotslice.pipeline.console import get_console

        self._console = get_console()
        self._console.has_plugin = True
        self._is_closed = False
        self._announced: set[str] = set()
        # Until the workflow executes, messages may be the output of an option such as `--lint`.
        self._preamble: list[str] = []
        self._errors: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        event, message = getattr(record, "event", None), record.getMessage()
        if event == LogEvent.WORKFLOW_STARTED:
            self._console.is_executing = True
        elif event == LogEvent.JOB_INFO:
            self._announce_stage(STAGE_DESCRIPTIONS.get(vars(record)["rule_name"]))
        elif event == LogEvent.JOB_ERROR:
            self._console.job_failures.append(_describe_job_failure(record))
        elif record.levelno >= logging.ERROR:
            self._errors.append(_shorten_error(record))
        elif record.levelno >= logging.WARNING or message.startswith(SLURM_RUN_ID):
            self._console.write(message)
        elif not self._console.is_executing:
            self._preamble.append(message)

    def close(self) -> None:
        """Snakemake calls this after the last record, and `logging` calls it again at exit."""
        if not self._is_closed:
            self._is_closed = True
            if not (self._console.is_executing or self._console.is_aborted):
                for message in self._preamble:
                    self._console.write(message)
            self._console.print_outcome(self._errors)
        super().close()

    def _announce_stage(self, description: str | None) -> None:
        if description and description not in self._announced and not self.common_settings.quiet:
            self._announced.add(description)
            self._console.write(f"{description}...")


def _describe_job_failure(record: logging.LogRecord) -> str:
    rule, detail, logs = (vars(record)[name] for name in ("rule_name", "rule_msg", "log"))
    return (
        f"A `{rule}` job failed without a message of its own. If it ran out of memory on a "
        f"cluster, add `--set-resources {rule}:mem_mb=MEGABYTES` to Snakemake's options. "
        f"Its logs are {', '.join(logs)}.\n{detail or ''}"
    ).strip()


def _shorten_error(record: logging.LogRecord) -> str:
    """An OSError, such as a full disk, is no fault in the program, so its traceback is dropped."""
    message = record.getMessage().strip()
    last_line = message.rpartition("\n")[2]
    if hasattr(record, "exception") and "[Errno " in last_line:
        return f"Snakemake stopped with {last_line}. Correct that, and run the command again."
    return message
