"""Running Snakemake, in this process, on the packaged workflow."""

import difflib
import json
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from snakemake.cli import args_to_api, get_argument_parser, parse_config
from snakemake.exceptions import CliException
from snakemake.utils import available_cpu_count
from snakemake_interface_common.exceptions import ApiError, WorkflowError

from hotslice.cli.flags import iter_flags
from hotslice.errors import HotsliceError
from hotslice.pipeline.config import check_config_file
from hotslice.pipeline.config_snapshot import save_config
from hotslice.pipeline.console import get_console

LOGGER_PLUGIN = "hotslice"
_OPTION_ERRORS = (ApiError, CliException, WorkflowError, ValueError)


def get_workflow_directory() -> Path:
    """Inside the package when it came from a wheel; else the checkout that it is installed from."""
    package = Path(__file__).parents[1]
    return package / "_workflow" if (package / "_workflow").is_dir() else package.parents[1]


def parse_snakemake_options(options: Sequence[str]) -> Namespace:
    """Parse with Snakemake's own parser. `targets` has the arguments that belong to no option."""
    if sum(word.partition("=")[0] in ("--config", "-C") for word in options) > 1:
        raise HotsliceError(
            "Snakemake would ignore all but the last --config. Give every key to one, as in "
            "`--config keep=24 invert=true`."
        )
    arguments = _parse_with_profiles(options, [])
    # By its path, or Snakemake would take any directory named `default` here for the profile.
    default_profile = str(get_workflow_directory() / "profiles" / "default")
    names = [*(arguments.profile or ()), arguments.workflow_profile or default_profile]
    arguments = _parse_with_profiles(options, [_find_packaged(n) for n in names if n != "none"])
    # `--config` takes every argument up to the next option, including a target.
    settings = arguments.config or []
    arguments.targets += [word for word in settings if "=" not in word]
    arguments.config = [_nest_setting(word) for word in settings if "=" in word]
    return arguments


def run_snakemake(
    arguments: Namespace,
    targets: Sequence[str],
    config_files: Sequence[str],
    config: Mapping[str, Any],
    *,
    is_pruning: bool = False,
) -> int:
    """`config` overrides the files. With `is_pruning`, `keep` implies `uniform`."""
    arguments.targets = list(targets)
    arguments.snakefile = arguments.snakefile or get_workflow_directory() / "Snakefile"
    names = (*config_files, *arguments.configfile)
    arguments.configfile = [Path(_find_packaged(str(name))) for name in names]
    arguments.config += [_format_setting(key, value) for key, value in config.items()]
    values: dict[str, Any] = {}
    for path in arguments.configfile:
        check_config_file(path)
        values |= yaml.safe_load(path.read_bytes())
    settings = _parse_settings(arguments.config)
    values |= settings
    # A saved config has every default, so its `uniform: false` is no choice of the user's.
    if is_pruning and values.get("keep") is not None and "uniform" not in settings:
        arguments.config.append("uniform=True")
    is_selecting = not {"all", "pruned"}.isdisjoint(targets)
    if is_selecting and config.get("calibration", {}).get("text") and values.get("assignment"):
        raise HotsliceError(
            f"The assignment {values['assignment']} selects the experts, so --text would have no "
            "effect. Remove --text, or remove `assignment` from the flags and the config file."
        )

    if arguments.executor in (None, "local") and not (arguments.cores or arguments.jobs):
        arguments.cores = available_cpu_count()
    shows_jobs = arguments.dryrun or arguments.verbose or arguments.printshellcmds
    if not (shows_jobs or arguments.debug_dag or arguments.logger):
        arguments.logger = [LOGGER_PLUGIN]
    _create_metadata_directory(Path(arguments.directory or ".").absolute())
    try:
        is_success = args_to_api(arguments, None)
    except _OPTION_ERRORS as error:
        raise HotsliceError(f"Snakemake refused its options: {error}") from None
    console = get_console()
    if is_success and console.planner and console.is_executing and not console.is_started:
        save_config(console.planner.graph.run)  # With no stale job, Snakemake calls no hook.
    return 130 if console.is_interrupted else int(not is_success)


def _parse_with_profiles(options: Sequence[str], profiles: Sequence[str]) -> Namespace:
    parser = get_argument_parser(profiles=profiles)

    def raise_error(message: str) -> NoReturn:  # The default prints 142 lines of usage.
        hint = _suggest_option(options, re.findall(r"--[\w-]+", parser.format_usage()))
        raise HotsliceError(f"In Snakemake's options: {message.rstrip('.')}. {hint}")

    parser.error = raise_error
    try:
        arguments, extras = parser.parse_known_args(list(options))
    except _OPTION_ERRORS as error:
        raise_error(str(error))
    if unknown := [word for word in extras if word.startswith("-")]:
        raise_error(f"{unknown[0]} is unknown")
    arguments.targets = [*arguments.targets, *extras]
    return arguments


def _suggest_option(options: Sequence[str], known_names: Sequence[str]) -> str:
    keys = {name: flag.key for flag in iter_flags() for name in flag.names}
    for name in (word.partition("=")[0] for word in options if word.startswith("--")):
        if name in keys:
            return (
                f"`{keys[name]}` is a config key: write `--config {keys[name]}=VALUE`, or give "
                f"{name} to a command such as `hotslice fetch`, before any `--`."
            )
        if name not in known_names and (matches := difflib.get_close_matches(name, known_names)):
            return f"Did you mean {matches[0]}?"
    return "`snakemake --help` describes them."


def _nest_setting(setting: str) -> str:
    """Snakemake refuses `section.key=value`, and takes `section={key: value}`."""
    name, _, text = setting.partition("=")
    section, _, key = name.partition(".")
    if not key:
        return setting
    return _format_setting(section, {key: _parse_settings([f"value={text}"])["value"]})


def _format_setting(key: str, value: Any) -> str:
    """As JSON, so that text such as 007 stays text. Snakemake strips quotes without the spaces."""
    return f"{key}= {json.dumps(value, ensure_ascii=False)} "


def _parse_settings(settings: Sequence[str]) -> dict[str, Any]:
    try:
        return parse_config(settings)
    except ValueError as error:
        raise HotsliceError(f"{error} Write `--config KEY=VALUE`, as in `keep=24`.") from None


def _create_metadata_directory(working_directory: Path) -> None:
    try:
        (working_directory / ".snakemake").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HotsliceError(
            f"Snakemake cannot write its .snakemake directory in {working_directory}: "
            f"{error.strerror}. Run the command from a directory that is writable."
        ) from None


def _find_packaged(name: str) -> str:
    """The user's own file or profile if there is one, else the packaged one of that name."""
    directory = get_workflow_directory()
    packaged = {f"config/{path.name}": path for path in (directory / "config").glob("*.yaml")}
    packaged |= dict.fromkeys(("slurm", "profiles/slurm"), directory / "profiles" / "slurm")
    # A directory named `slurm` more often holds logs than a profile.
    is_users = Path(name).is_file() or any(Path(name).glob("config*.yaml"))
    is_users = is_users or any(Path(name).glob("profile*.yaml"))
    return name if is_users else str(packaged.get(name, name))
