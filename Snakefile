# hotslice: fetch the hot experts of a checkpoint, verify them, and report.
#
# A job's output is its record, whose path changes when the job is stale. Inputs are therefore
# `ancient`: no timestamp decides anything. src/hotslice/pipeline/dependencies/ has the dependencies.

from pathlib import Path

from snakemake.utils import min_version

from hotslice.pipeline.job_commands import JobCommands

min_version("9.27")

# First, so that the server imports hotslice while this process does.
COMMANDS = JobCommands()
if workflow.is_main_process:
    COMMANDS.start_server("common")

from hotslice.pipeline.session import Session

# Stages run on Snakemake's own interpreter, which has hotslice; this file says what that needs.
ENVIRONMENT = Path(workflow.basedir, "envs", "environment.yaml")

# A config that the user names stands alone, so nothing from this one can leak into it.
if not workflow.overwrite_configfiles:

    configfile: Path(workflow.basedir, "config", "config.yaml")


SESSION = Session(config, workflow, checkpoints, COMMANDS)
CONFIG = SESSION.run.config


wildcard_constraints:
    part=r"[\w-]+",
    side="source|reference",
    token=r"[\w-]+",


include: "workflow/rules/checkpoint.smk"
include: "workflow/rules/select.smk"
include: "workflow/rules/manifest.smk"
include: "workflow/rules/download.smk"
include: "workflow/rules/verify.smk"
include: "workflow/rules/report.smk"
include: "workflow/rules/pruned.smk"
include: "workflow/rules/export.smk"
include: "workflow/rules/audit.smk"
include: "workflow/rules/scores.smk"


rule all:
    """Fetch and verify the selected experts."""
    default_target: True
    input:
        ancient(SESSION.get_target_inputs("all")),


rule plan:
    """Print the cost, before any weight is fetched."""
    input:
        ancient(SESSION.get_target_inputs("plan")),


rule pruned:
    """Also write a smaller model that loads."""
    input:
        ancient(SESSION.get_target_inputs("pruned")),


rule regions:
    """Save the byte ranges of the manifest as files."""
    input:
        ancient(SESSION.get_target_inputs("regions")),


onstart:
    SESSION.start()


onsuccess:
    SESSION.console.end()


onerror:
    SESSION.console.end()
