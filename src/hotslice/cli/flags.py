"""A flag for each key of the config's schema."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple, get_args

import msgspec
from cyclopts import Parameter

from hotslice.pipeline.schema import Config, Section

SHORT_FORMS = {
    "calibration.text": "--text",
    "calibration.held_out": "--held-out",
    "export.dtype": "--dtype",
    "export.num_layers": "--num-layers",
    "export.replace": "--replace",
}


class Flag(NamedTuple):
    """Values stay text, so that flags and config files get the same validation and messages."""

    key: str  # such as `verify.min_cosine`
    kind: type  # bool, list, dict or str

    @property
    def parameter_name(self) -> str:
        return self.key.replace(".", "__")

    @property
    def names(self) -> list[str]:
        """The preferred name is first."""
        name = f"--{self.key.replace('_', '-')}"
        return [SHORT_FORMS[self.key], name] if self.key in SHORT_FORMS else [name]

    def create_parameter(self, metavar: str = "", description: str = "") -> inspect.Parameter:
        """`--help` describes the flag only if it has a `description`."""
        is_multiple = self.kind in (list, dict)
        settings = Parameter(
            name=self.names,
            help=description,
            metavar=metavar or None,
            show=bool(description),
            negative=self.names[0].replace("--", "--no-") if self.kind is bool else (),
            consume_multiple=is_multiple,
        )
        kind = list[str] if is_multiple else self.kind
        annotation = Annotated[kind | None, settings]  # type: ignore[valid-type]
        return inspect.Parameter(
            self.parameter_name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )


def iter_flags(section: type[Section] = Config, prefix: str = "") -> Iterator[Flag]:
    for field in msgspec.structs.fields(section):
        if field.type in Section.__subclasses__():
            yield from iter_flags(field.type, f"{field.name}.")
        else:
            yield Flag(prefix + field.name, _get_kind(field.type))


def collect_config(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The nested config of the flags that were given, from the parameters of a command.

    A mapping stays a list of `KEY=VALUE`, because Snakemake would merge it with a file's.
    """
    config: dict[str, Any] = {}
    for flag in iter_flags():
        if (value := arguments.get(flag.parameter_name)) is not None:
            section, _, key = flag.key.rpartition(".")
            values = config.setdefault(section, {}) if section else config
            values[key] = value
    return config


def _get_kind(annotation: Any) -> type:
    for kind in (bool, list, dict):
        if annotation is kind or getattr(annotation, "__origin__", None) is kind:
            return kind
    return next((kind for kind in map(_get_kind, get_args(annotation)) if kind is not str), str)
