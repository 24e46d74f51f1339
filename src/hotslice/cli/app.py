"""The table of commands. A command's module is imported only when the command is chosen."""

import sys

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError

from hotslice.errors import escape_unprintable

USAGE_ERROR = 2
_COMMANDS = {
    "plan": ("targets", "Show the cost, before any weight is fetched."),
    "fetch": ("targets", "Fetch and verify the selected experts."),
    "audit": ("targets", "Check every weight of a checkpoint."),
    "calibrate": ("targets", "Score the experts on your text."),
    "prune": ("targets", "Write a model with fewer experts."),
    "export": ("targets", "Write a dequantized, truncated or combined model."),
    "run": ("run", "Run the workflow with Snakemake's options."),
    "check": ("check", "Check results against their checksums."),
    "clean": ("clean", "Free the disk space that no results use."),
    "inspect": ("inspect", "Show what a checkpoint holds."),
    "probe": ("probe", "Find a config with which transformers loads a checkpoint."),
}
_EXAMPLES = """\
Examples:
  hotslice run                                    # an offline demo
  hotslice fetch org/model --assignment hot.json
  hotslice prune org/model --text code/ --keep 24"""


def create_app() -> App:
    app = App(
        name="hotslice",
        help="Fetch, audit, prune and export MoE checkpoints where they are stored.",
        help_epilogue=_EXAMPLES,
        help_format="plaintext",
        help_formatter="plain",
        version=_get_version,
        default_parameter=Parameter(negative=()),
    )
    for index, (name, (module, summary)) in enumerate(_COMMANDS.items()):
        app.command(f"hotslice.cli.{module}:{name}", name=name, help=summary, sort_key=index)
    return app


def run_command(arguments: list[str]) -> int:
    """A command with the parameter `snakemake_options` receives the arguments after `--`."""
    index = arguments.index("--") if "--" in arguments else len(arguments)
    app = create_app()
    try:
        command, bound, unparsed = app.parse_args(
            arguments[:index], print_error=False, exit_on_error=False
        )
        if "snakemake_options" in unparsed:
            bound.arguments["snakemake_options"] = arguments[index + 1 :]
        elif arguments[index:]:
            command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        print(f"hotslice: {_format_usage_error(error)}", file=sys.stderr)
        return USAGE_ERROR
    return command(*bound.args, **bound.kwargs) or 0


def _format_usage_error(error: CycloptsError) -> str:
    command = " ".join(["hotslice", *(error.command_chain or ())])
    message = f"{escape_unprintable(str(error))} See `{command} --help`."
    module, _ = _COMMANDS.get(command.rpartition(" ")[2], ("", ""))
    if isinstance(error, UnknownOptionError) and module == "targets":
        message += " Snakemake's options go after `--`."
    return message


def _get_version() -> str:
    from importlib.metadata import version

    return f"hotslice {version('hotslice')}"
