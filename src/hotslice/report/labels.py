"""Names and numbers in the short forms that a report shows."""

import math
from collections.abc import Iterable, Mapping
from pathlib import PurePath

from hotslice.errors import escape_unprintable

STATUS_LABELS = {
    "fail": "failed",
    "warn": "with warnings",
    "unverified": "unverified",
    "pass": "passed",
}


def format_example_name(example: Mapping[str, str]) -> str:
    """The module, and also the expert if that module is a stack of experts."""
    name, module = example["name"], example["module"]
    if module and not module.endswith(name.partition(".experts.")[2]):
        return f"{module} ({name})"
    return module or name


def shorten_text(text: str, length: int = 160) -> str:
    """Cut from the middle: a tensor's name differs from its neighbours' at the end."""
    if len(text) > length:
        text = f"{text[: length // 2]}…{text[-length // 2 :]}"
    return escape_unprintable(text)


def shorten_paths(paths: Iterable[str]) -> dict[str, str]:
    """Map each path to its shortest suffix that none of the other `paths` ends with."""
    components = {path: PurePath(path).parts for path in paths}

    def find_suffix(parts: tuple[str, ...]) -> str:
        others = [other for other in components.values() if other != parts]
        count = 1
        while any(other[-count:] == parts[-count:] for other in others):
            count += 1
        return str(PurePath(*parts[-count:]))

    return {path: find_suffix(parts) for path, parts in components.items()}


def round_value(value: float | None, precision: str = ".4g") -> float | None:
    """Fewer digits compress better. A value that is not finite becomes None."""
    return float(format(value, precision)) if value is not None and math.isfinite(value) else None
