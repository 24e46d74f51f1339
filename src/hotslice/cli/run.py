"""`hotslice run`: any target, with Snakemake's own command line."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from hotslice.errors import HotsliceError

run = App(
    name="run",
    usage="Usage: hotslice run [CONFIG] [TARGET] [SNAKEMAKE_OPTIONS]",
    help_epilogue="""\
CONFIG is a YAML file, or a packaged example: config/granite.yaml or
config/glm-5.2.yaml. Without one, an offline demo runs. TARGET is all, plan,
regions, audit, scores, pruned or export. All cores are used by default.

Examples:
  hotslice run config/granite.yaml pruned --config keep=24
  hotslice run my.yaml --profile slurm""",
)


@run.default
def run_workflow(
    *words: Annotated[str, Parameter(allow_leading_hyphen=True, show=False)],
    snakemake_options: Annotated[Sequence[str], Parameter(parse=False)] = (),
) -> int:
    from hotslice.cli.launcher import parse_snakemake_options, run_snakemake
    from hotslice.pipeline.graph import TARGETS

    # In Snakemake's own command line, `--` precedes targets.
    has_options = any(word.startswith("-") for word in snakemake_options)
    arguments = parse_snakemake_options([*words, *(snakemake_options if has_options else ())])
    names = [*arguments.targets, *(() if has_options else snakemake_options)]
    config_files = [name for name in names if name not in TARGETS]
    for path in map(Path, config_files):
        if not path.suffix and not path.is_file():
            raise HotsliceError(
                f"`{path}` is no config file, and no target: those are {', '.join(TARGETS)}. "
                "To name a checkpoint, use a command such as `hotslice fetch`."
            )
    return run_snakemake(arguments, [name for name in names if name in TARGETS], config_files, {})
