"""Where a model's code came from."""

import inspect
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotslice.errors import HotsliceError
from hotslice.provenance import read_git_state


def check_code_root(model: nn.Module, roots: list[Path]) -> None:
    used = {type(module) for module in model.modules()}
    external_classes = [
        f"{_format_class_name(cls)} from {file or 'no file'}"
        for cls, file in _find_class_files(model).items()
        if not (file and any(file.is_relative_to(root) for root in roots))
        # A base class from an installed library, such as PreTrainedModel, is not a stale copy.
        and (cls in used or not (file and {"site-packages", "dist-packages"} & set(file.parts)))
    ]
    if external_classes:
        raise HotsliceError(
            f"The model has classes from outside {' and '.join(map(str, roots))}: "
            f"{', '.join(external_classes)}. Put that directory first on PYTHONPATH, or "
            "list theirs in code_root= too."
        )


def collect_provenance(
    model: nn.Module, env: Iterable[str], device: torch.device
) -> dict[str, Any]:
    files = _find_class_files(model)
    states = {str(file): read_git_state(file) for file in dict.fromkeys(files.values()) if file}
    tracked = [state for state in states.values() if state["commit"]]
    return {
        "files": {_format_class_name(cls): file and str(file) for cls, file in files.items()},
        "commit": tracked[0]["commit"] if tracked else None,
        "dirty": any(state["dirty"] for state in tracked) if tracked else None,
        "git": states,
        "env": {name: os.environ.get(name) for name in env},
        "torch": str(torch.__version__),
        "device": str(device),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }


def _find_class_files(model: nn.Module) -> dict[type, Path | None]:
    """The model's module classes and their bases, outermost first, without torch's own."""
    classes = dict.fromkeys(cls for module in model.modules() for cls in type(module).__mro__)
    return {
        cls: _find_source_file(cls)
        for cls in classes
        if issubclass(cls, nn.Module) and cls.__module__.partition(".")[0] != "torch"
    }


def _find_source_file(cls: type) -> Path | None:
    # A module that was loaded by its path is not in sys.modules, but its methods know the file.
    methods = [member for member in vars(cls).values() if inspect.isfunction(member)]
    names = [
        getattr(sys.modules.get(cls.__module__), "__file__", None),
        *(inspect.unwrap(method).__code__.co_filename for method in methods),
    ]
    return next((Path(name).resolve() for name in names if name and Path(name).is_file()), None)


def _format_class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
