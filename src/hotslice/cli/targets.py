"""The commands that each run one target of the workflow, with the config given as flags."""

import inspect
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from hotslice.cli.flags import collect_config, iter_flags
from hotslice.errors import HotsliceError

# The placeholder and the description of each flag that some command's `--help` explains.
_FLAG_HELP = {
    "assignment": ("FILE", "Experts or their scores, a pruned model, or `all`."),
    "keep": ("BUDGET", "A count per layer (24), a share (30%) or a size (120GB)."),
    "reference": ("LOCATION", "The original to compare with."),
    "results": ("DIRECTORY", "Where the run writes. The default is results."),
    "verify.coverage": ("SHARE", "The share of rows that is compared, up to 1."),
    "calibration.text": ("PATH", "Text to score the experts on."),
    "calibration.held_out": ("PATH", "Text to measure the loss on."),
    "export.dtype": ("DTYPE", "bfloat16, float16 or float32."),
    "export.num_layers": ("COUNT", "Keep only the first layers."),
    "export.replace": ("PATTERN=LOCATION", "Take modules from there."),
}
_SELECTION_KEYS = ("assignment", "keep", "field", "invert", "uniform", "skip_layers")
# The keys and sections that a command ignores. A config file may have them, but a flag may not.
_UNUSED_KEYS = {
    "fetch": ("export", "pruned"),
    "audit": (*_SELECTION_KEYS, "calibration", "export", "pruned"),
    "calibrate": ("assignment", "reference", "verify", "export", "pruned"),
    "export": (*_SELECTION_KEYS, "calibration", "pruned"),
}
_SOURCE = Annotated[
    str | None, Parameter(name="SOURCE", help="A Hub id, a URL, a directory or a config file.")
]
_DRY_RUN = Annotated[bool, Parameter(alias="-n", show=False)]
_SNAKEMAKE_OPTIONS = Annotated[Sequence[str], Parameter(parse=False)]


def create_command(name: str, target: str, main_keys: Sequence[str], *examples: str) -> App:
    """`--help` explains the flags of `main_keys`, and only lists the others."""

    def run_target(
        location: _SOURCE = None,
        /,
        *,
        dry_run: _DRY_RUN = False,
        snakemake_options: _SNAKEMAKE_OPTIONS = (),
        **arguments: Any,
    ) -> int:
        for flag in unused_flags:
            if arguments.get(flag.parameter_name) is not None:
                raise HotsliceError(
                    f"`hotslice {name}` does not use {flag.names[0]}. Remove it, or use a command "
                    "that does, such as `hotslice prune`."
                )
        options = [*snakemake_options, *["--dry-run"] * dry_run]
        return _run_target(name, target, location, collect_config(arguments), options)

    explained = {key: _FLAG_HELP[key] for key in (*main_keys, "results")}
    flags = list(iter_flags())
    unused_flags = [f for f in flags if f.key.partition(".")[0] in _UNUSED_KEYS.get(name, ())]
    *parameters, _ = inspect.signature(run_target).parameters.values()
    parameters += [flag.create_parameter(*explained.get(flag.key, ())) for flag in flags]
    run_target.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_target.__annotations__ = {p.name: p.annotation for p in parameters}

    other_flags = " ".join(
        flag.names[0] for flag in flags if flag.key not in explained and flag not in unused_flags
    )
    epilogue = [
        textwrap.fill(f"Other config keys: {other_flags}", 79, break_on_hyphens=False),
        "\nExamples:",
        *(f"  hotslice {name} {example}" for example in examples),
    ]
    return App(
        name=name,
        usage=f"Usage: hotslice {name} SOURCE [FLAGS] [-- SNAKEMAKE_OPTIONS]",
        default_command=run_target,
        help_epilogue="\n".join(epilogue),
    )


def _run_target(
    name: str, target: str, location: str | None, config: dict[str, Any], options: list[str]
) -> int:
    from hotslice.cli.launcher import parse_snakemake_options, run_snakemake

    config_files = [location] if location and _is_config_file(location) else []
    if location and not config_files:
        if "source" in config:
            raise HotsliceError(f"SOURCE is {location}, so --source is redundant. Give only one.")
        config["source"] = location
    elif not (config_files or "source" in config):
        raise HotsliceError(
            f"`hotslice {name}` needs a SOURCE: a Hub id, a URL, a directory or a config file. "
            f"`hotslice {name} --help` has examples."
        )
    arguments = parse_snakemake_options(options)
    if arguments.targets:
        raise HotsliceError(
            f"`{arguments.targets[0]}` follows `--`, but is no option of Snakemake's. "
            "Put SOURCE and hotslice's flags before `--`."
        )
    return run_snakemake(arguments, [target], config_files, config, is_pruning=name == "prune")


def _is_config_file(location: str) -> bool:
    path = Path(location)
    if "://" in location or path.is_dir():
        return False
    is_json = path.suffix == ".json" and not any(path.parent.glob("*.safetensors"))
    return is_json or path.suffix in (".yaml", ".yml")


plan = create_command(
    "plan",
    "plan",
    ["assignment", "keep", "reference", "calibration.text"],
    "org/model --assignment hot.json",
    "my.yaml --keep 120GB",
)
fetch = create_command(
    "fetch",
    "all",
    ["assignment", "keep", "reference", "verify.coverage"],
    "org/model-NVFP4 --assignment hot.json --reference org/model",
    "my.yaml -- --profile slurm",
)
audit = create_command(
    "audit", "audit", ["reference", "verify.coverage"], "org/model-NVFP4 --reference org/model"
)
calibrate = create_command(
    "calibrate",
    "scores",
    ["keep", "calibration.text", "calibration.held_out"],
    "org/model --text code/ chat.jsonl",
)
prune = create_command(
    "prune",
    "pruned",
    ["assignment", "keep", "calibration.text"],
    "org/model --text code/ --keep 24",
    "org/model --assignment scores.json --keep 30%",
)
export = create_command(
    "export",
    "export",
    ["export.dtype", "export.num_layers", "export.replace"],
    "org/model-FP8 --dtype bfloat16 --num-layers 4",
    "org/model --replace '*.self_attn=org/other'",
)
