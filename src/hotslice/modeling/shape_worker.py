"""The subprocess that compares stored shapes with those of a model on the meta device.

A config is untrusted, and transformers loops and allocates as it says, even on the meta device.
A process of its own can be given limits. It reads a request from stdin and replies on stdout.
"""

import os
import re
import resource
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import torch

from hotslice.checkpoint.model_config import CONFIG_FILE, serialize_config
from hotslice.formats.schemes import Shape
from hotslice.modeling.meta_model import QUANTIZATION_METHODS, MetaModel, Route, summarize_error
from hotslice.modeling.modules import mask_numbers
from hotslice.modeling.shape_check import DenseModel, Mismatch, ShapeReport

_EXPERT_ID = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def build_report(planned: DenseModel, source: DenseModel) -> ShapeReport:
    mismatches = list(iter_mismatches(planned))
    source_keys = {m.key for m in iter_mismatches(source)} if mismatches else set()
    return ShapeReport(
        introduced=[m for m in mismatches if m.key not in source_keys],
        inherited=[m for m in mismatches if m.key in source_keys],
        quantization_methods=QUANTIZATION_METHODS,
    )


def iter_mismatches(model: DenseModel) -> Iterator[Mismatch]:
    try:
        with TemporaryDirectory() as directory:
            Path(directory, CONFIG_FILE).write_bytes(serialize_config(model.config))
            meta_model = MetaModel(Path(directory), trust_remote_code=False)
    except Exception as error:  # Any error from the library is the result.
        yield Mismatch("build", "", f"it cannot build the model ({summarize_error(error):.300})")
        return

    names_by_route, unused = _route_tensors(meta_model, model.shapes)
    loader, parameters = meta_model.loader, meta_model.parameters
    filled = {name for route in names_by_route for name in loader.list_filled_parameters(route)}
    missing, unused = meta_model.filter_ignored_keys(parameters.keys() - filled, unused)
    for name in sorted(missing):
        yield Mismatch("missing", name, f"no tensor fills {name}")

    names_by_target: dict[str, list[str]] = defaultdict(list)
    for route, names in names_by_route.items():
        names_by_target[route.target] += names
    checked = set()
    for target, names in names_by_target.items():
        shapes = {name: model.shapes[name] for name in names}
        # Converting meta tensors is slow, and most layers are alike.
        key = mask_numbers(target), parameters[target].shape, tuple(shapes.values())
        if key not in checked:
            mismatches = list(_compare_shapes(meta_model, target, shapes))
            yield from mismatches
            checked |= set() if mismatches else {key}
    for name in sorted(unused):
        yield Mismatch("unused", _EXPERT_ID.sub("0", name), f"no parameter takes {name}")


def _route_tensors(
    meta_model: MetaModel, shapes: Mapping[str, Shape]
) -> tuple[dict[Route, list[str]], set[str]]:
    """The tensors that take each route, and those that have none."""
    names_by_route, unused = defaultdict(list), set()
    fused_routes: dict[str, Route] = {}  # Routing is slow, and fused experts share one route.
    for name in shapes:
        key = _EXPERT_ID.sub("0", name)
        route = fused_routes.get(key) or meta_model.loader.find_route(name)
        if route is None:
            unused.add(name)
            continue
        names_by_route[route].append(name)
        if not _EXPERT_ID.search(route.target):
            fused_routes[key] = route
    return names_by_route, unused


def _compare_shapes(
    meta_model: MetaModel, target: str, shapes: Mapping[str, Shape]
) -> Iterator[Mismatch]:
    try:
        tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        converted = meta_model.loader.convert(tensors)
        expected_shapes = {name: list(meta_model.parameters[name].shape) for name in converted}
    except Exception as error:
        cause = f"{summarize_error(error):.300}"
        yield Mismatch("shape", target, f"it cannot assemble {target} ({cause})")
        return
    for name, expected in expected_shapes.items():
        actual = list(converted[name].shape)
        # One mismatch per axis, so that a source's wrong width cannot hide a wrong expert count.
        for axis in range(max(len(expected), len(actual))):
            if expected[axis : axis + 1] != actual[axis : axis + 1]:
                subject = f"{_EXPERT_ID.sub('0', name)}[{axis}]"
                yield Mismatch("shape", subject, f"it expects {name} as {expected}, not {actual}")


def _limit_resources(cpu_seconds: int, memory_bytes: int) -> None:
    """The limits are in addition to what the imports have used."""
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    usage = resource.getrusage(resource.RUSAGE_SELF)
    for kind, limit in (
        (resource.RLIMIT_DATA, data_pages * resource.getpagesize() + memory_bytes),
        (resource.RLIMIT_CPU, int(usage.ru_utime + usage.ru_stime) + cpu_seconds),
        (resource.RLIMIT_CORE, 0),
    ):
        _, hard_limit = resource.getrlimit(kind)
        if hard_limit == resource.RLIM_INFINITY or limit < hard_limit:
            resource.setrlimit(kind, (limit, limit))


def main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[DenseModel, DenseModel])
    _limit_resources(*map(int, sys.argv[1:]))
    with redirect_stdout(sys.stderr):
        report = build_report(*request)
    sys.stdout.buffer.write(msgspec.json.encode(report))
    sys.stdout.flush()
    os._exit(0)  # Finalizing torch would take half a second.
