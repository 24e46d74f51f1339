"""Validating the config that the user wrote, and resolving its paths, sizes and locations."""

import difflib
import json
import re
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from hotslice.errors import HotsliceError
from hotslice.pipeline.results import Results
from hotslice.pipeline.run import Run
from hotslice.pipeline.schema import Calibration, Config, Section
from hotslice.selection.budgets import parse_keep
from hotslice.selection.parsers.documents import load_yaml
from hotslice.sizes import parse_size
from hotslice.storage.location import Location, parse_location
from hotslice.storage.regions import Coalescing
from hotslice.storage.store import Store

REMOTE_COVERAGE = 0.02
_SEE_DOCS = "docs/config.md describes every key."
_FILE_EXTENSION = re.compile(r"\.[a-zA-Z]\w*")
_OCTAL_OR_SEXAGESIMAL = re.compile(r"0+[1-7][0-7]+|[1-9]\d*(:[0-5]?\d)+")


def resolve_config(values: Mapping[str, Any], workflow_directory: Path) -> Run:
    """The example configs keep their files in `workflow_directory`, beside the Snakefile."""
    config = _validate_section(values, Config)
    is_demo = config.source is None
    results = Results(_resolve_path(config.results or ("results/demo" if is_demo else "results")))
    if re.search(r"[{}]", str(results.root)):
        raise HotsliceError(f"Snakemake cannot use braces in `results`: {results.root}. Rename it.")
    reference: Location | None
    assignment: Location | str | None
    if is_demo:
        source, reference, assignment = _get_demo_inputs(config, results)
    else:
        source = _parse_location(str(config.source), "source")
        reference = _parse_location(config.reference, "reference") if config.reference else None
        assignment = config.assignment and _find_assignment(config.assignment, workflow_directory)
    assignment_location = assignment if isinstance(assignment, Location) else None
    replacements = {
        pattern: _parse_location(text, "export.replace")
        for pattern, text in config.export.replace.items()
    }
    store = _resolve_path(config.store) if config.store else results.root / "store"
    inputs = [] if is_demo else [source, reference, assignment_location]
    for location in filter(None, (*inputs, *replacements.values())):
        _refuse_overlap(location, results, Store(store))
    if isinstance(assignment, str) and Path(assignment) in results.reserved_paths:
        raise HotsliceError(
            f"This run would overwrite its own assignment, {assignment}. "
            "Copy that out of `results`, and name the copy."
        )

    coverage = config.verify.coverage
    if coverage == "auto":
        coverage = REMOTE_COVERAGE if reference and reference.kind != "folder" else 1.0
    is_auto = str(config.part_size).lower() == "auto"
    max_gap = _parse_size(config.coalesce.max_gap, "coalesce.max_gap")
    return Run(
        config=replace(
            config,
            source=str(source),
            reference=str(reference) if reference else None,
            assignment=str(assignment) if assignment else None,
            skip_layers=sorted(set(config.skip_layers)),
            results=str(results.root),
            store=str(store),
            calibration=_resolve_calibration(config.calibration),
            export=replace(config.export, replace={k: str(v) for k, v in replacements.items()}),
        ),
        release=version("hotslice"),
        is_demo=is_demo,
        source=source,
        reference=reference,
        assignment_location=assignment_location,
        replacements=replacements,
        results_directory=str(results.root),
        store_directory=str(store),
        store_size=_parse_size(config.store_size, "store_size"),
        part_size=None if is_auto else _parse_size(config.part_size, "part_size"),
        coalescing=Coalescing(max_gap, config.coalesce.max_waste),
        coverage=coverage,
        keep=_parse_keep(config.keep),
        field=None if config.field is None else str(config.field),
    )


def check_config_file(path: Path) -> None:
    """Snakemake's reader gives no line for a syntax error, and accepts a repeated key."""
    if not path.is_file():
        raise HotsliceError(f"There is no config file {path.absolute()}. Check the name.")
    try:
        values = load_yaml(path) if path.read_bytes().strip() else None
        if not isinstance(values, dict):
            raise HotsliceError("it holds no keys. Write one to a line, as in `source: org/model`.")
        _refuse_yaml_1_1_numbers(path)
    except HotsliceError as error:
        raise HotsliceError(f"The config {path}: {error}") from None


def _refuse_yaml_1_1_numbers(path: Path) -> None:
    """Snakemake reads YAML 1.1, in which 010 is 8 and 1:30 is 90."""
    for token in yaml.scan(path.read_bytes(), yaml.CBaseLoader):
        if (
            isinstance(token, yaml.ScalarToken)
            and token.plain
            and _OCTAL_OR_SEXAGESIMAL.fullmatch(token.value)
        ):
            line = token.start_mark.line + 1  # type: ignore[union-attr]
            raise HotsliceError(
                f"YAML would read {token.value}, on line {line}, as another "
                "number. Write it with no leading zero or colon, or put it in quotes."
            )


def _validate_section[S: Section](
    values: Mapping[str, Any], section: type[S], prefix: str = ""
) -> S:
    """A key with no value counts as absent."""
    kinds = {field.name: field.type for field in msgspec.structs.fields(section)}
    converted = {}
    for key, value in values.items():
        if key not in kinds:
            raise HotsliceError(
                f"The config has an unknown key, `{prefix}{key}`. {_suggest_key(key)}"
            )
        if value is not None:
            converted[key] = _convert_value(value, kinds[key], prefix + key)
    return section(**converted)


def _convert_value(value: Any, kind: Any, key: str) -> Any:
    if kind in Section.__subclasses__():
        if isinstance(value, Mapping):
            return _validate_section(value, kind, f"{key}.")
        expected = f"a section, with keys such as `{kind.__struct_fields__[0]}` indented under it"
    else:
        value = value.strip() if isinstance(value, str) else value
        if key == "export.replace" and isinstance(value, list):
            value = _parse_replacements(value)
        with suppress(msgspec.ValidationError):
            return msgspec.convert(value, kind, strict=False)
        # `--config` gives nested numbers as text, and so does YAML for 1e-3.
        with suppress(ValueError):
            if isinstance(value, str):
                return msgspec.convert(float(value), kind)
        expected = kind.__metadata__[-1].description
    value_text = textwrap.shorten(json.dumps(value, default=str, skipkeys=True), 80)
    raise HotsliceError(f"The config's `{key}` is {value_text}, but it must be {expected}.")


def _parse_replacements(items: list[Any]) -> dict[str, str]:
    replacements: dict[str, str] = {}
    for item in items:
        pattern, _, location = str(item).partition("=")
        if not (pattern and location) or pattern in replacements:
            raise HotsliceError(
                "--replace, or a list in `export.replace`, takes PATTERN=LOCATION, with each "
                f"pattern once, but got {item!r}. Write it as in '*.self_attn=org/other'."
            )
        replacements[pattern] = location
    return replacements


def _suggest_key(key: object) -> str:
    descriptions = {}
    for field in msgspec.structs.fields(Config):
        descriptions[field.name] = f"`{field.name}`"
        for inner in getattr(field.type, "__struct_fields__", ()):
            descriptions[inner] = f"`{inner}`, indented under `{field.name}:`"
    matches = difflib.get_close_matches(str(key).lower().rpartition(".")[2], descriptions, n=1)
    return f"Did you mean {descriptions[matches[0]]}?" if matches else _SEE_DOCS


def _resolve_calibration(calibration: Calibration) -> Calibration:
    def resolve_paths(paths: list[str]) -> list[str]:
        return [str(_resolve_path(path)) for path in paths]

    held_out = calibration.held_out and resolve_paths(calibration.held_out)
    return replace(calibration, text=resolve_paths(calibration.text), held_out=held_out)


def _get_demo_inputs(config: Config, results: Results) -> tuple[Location, Location, str]:
    for key in ("assignment", "reference"):
        if getattr(config, key):
            raise HotsliceError(
                f"The config has `{key}` but no `source`. Add the checkpoint to take experts "
                "from, such as `source: org/model`."
            )
    source, reference = (Location("folder", str(results.demo / n)) for n in ("source", "reference"))
    return source, reference, str(results.demo / "hot.json")


def _find_assignment(name: str, workflow_directory: Path) -> Location | str:
    if name == "all":
        return name
    example = [workflow_directory / name] if Path(name).parent == Path("config") else []
    for path in (_resolve_path(name), *example):
        if path.is_file():
            return str(path)
    if _is_model_location(name):
        return _parse_location(name, "assignment")
    raise HotsliceError(
        f"There is no assignment file {_resolve_path(name)}. Correct `assignment` in the config; "
        "a relative path starts at the working directory."
    )


def _is_model_location(name: str) -> bool:
    """A Hub id also has the form of a relative path, so it must not look like a mistyped file."""
    if "://" in name or _resolve_path(name).is_dir():
        return True
    path = Path(name)
    if len(path.parts) < 2 or name.startswith(("/", ".", "~")):
        return False
    return "@" in name or not (path.parent.is_dir() or _FILE_EXTENSION.fullmatch(path.suffix))


def _refuse_overlap(location: Location, results: Results, store: Store) -> None:
    if location.kind != "folder":
        return
    outputs = [results.experts, results.regions, results.parts, results.state, results.logs]
    outputs += [path for model in results.models for path in (model.root, model.staging)]
    # The run writes only index files into these two, so their subdirectories are safe.
    is_index_directory = Path(location.address) in (results.root, results.reference.root)
    if is_index_directory or any(
        map(Path(location.address).is_relative_to, [*outputs, store.root])
    ):
        raise HotsliceError(
            f"This run would write into {location}, which it also reads. Choose another `results`."
        )


def _resolve_path(path: str) -> Path:
    try:
        return Path(path).expanduser().resolve()
    except RuntimeError as error:
        raise HotsliceError(
            f"Cannot resolve the path {path!r}: {error} Write it in full."
        ) from None


def _parse_location(text: str, key: str) -> Location:
    try:
        return parse_location(str(_resolve_path(text)) if text.startswith("~") else text)
    except HotsliceError as error:
        raise HotsliceError(f"The config's `{key}`: {error}") from None


def _parse_keep(keep: float | str | None) -> int | str | None:
    if keep is None:
        return None
    budget = parse_keep(str(keep))
    return budget if isinstance(budget, int) else str(keep)


def _parse_size(size: int | str, key: str) -> int:
    try:
        return parse_size(size)
    except HotsliceError as error:
        raise HotsliceError(f"The config's `{key}`: {error}") from None
