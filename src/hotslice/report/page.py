"""report.html: the report as one file that opens offline.

A one-file Snakemake report holds the page as a base64 data URL, which Chromium caps at 2 MiB.
To stay under the 1.5 MiB that leaves, the charting library is a small one and is gzipped.
"""

import base64
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import msgspec
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from zlib_ng import gzip_ng

from hotslice.formatting import format_count, format_list, format_ranges
from hotslice.report.document import Section
from hotslice.report.expert_grid import find_criterion
from hotslice.report.labels import STATUS_LABELS, format_example_name, shorten_text
from hotslice.sizes import format_size

ASSETS = Path(__file__).with_name("assets")
# In the order of the page, on which a section that failed comes first.
TITLES = {
    "pruned": "Pruned model",
    "exported": "Exported model",
    "calibration": "Calibration",
    "verification": "Experts",
    "audit": "Audit",
}


def render_page(sections: Sequence[Section]) -> str:
    """The first of `sections` provides the provenance."""
    summaries: dict[str, Any] = {section.name: section.summary for section in sections}
    charts = _merge_scores({section.name: section.charts for section in sections})
    names = [name for name in TITLES if name in summaries]
    template = _get_environment().get_template("page.html.jinja")
    return template.render(
        names=sorted(names, key=lambda name: summaries[name].get("verdict") != "fail"),
        titles=TITLES,
        summaries=_remove_directories(summaries),
        provenances=_remove_directories({section.name: section.provenance for section in sections}),
        charts=charts,
        data=_pack(msgspec.json.encode(charts)),
        library=_pack_library(),
    )


def preload_page() -> Iterator[None]:
    """Do the work of `render_page` that needs no results, and yield between its steps."""
    _pack_library()
    format_size(0)  # It imports its library on the first call.
    for name in _get_environment().list_templates():
        yield
        _get_environment().get_template(name)


def _merge_scores(charts: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """If the calibration's scores made the selection, one heat map shows both."""
    assignment = charts.get("verification", {}).get("scores")
    calibration = charts.get("calibration", {}).get("scores")
    if not (assignment and calibration and (field := find_criterion(calibration, assignment))):
        return charts
    return charts | {
        "calibration": charts["calibration"] | {"selection_field": field},
        "verification": charts["verification"] | {"scores": None},
    }


def _remove_directories(value: Any) -> Any:
    """People publish the page, so an absolute path appears in it as its last component."""
    if isinstance(value, Mapping):
        return {key: _remove_directories(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_remove_directories, value))
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


@cache
def _pack_library() -> Markup:
    """Only the JavaScript: Bokeh's Python side is slow to import, and not needed."""
    directory = Path(str(distribution("bokeh").locate_file("bokeh/server/static/js")))
    scripts = ((directory / name).read_bytes() for name in ("bokeh.min.js", "bokeh-api.min.js"))
    return _pack(b"\n".join(scripts))


def _pack(content: bytes) -> Markup:
    """Base64 has no character that could end the element that holds it."""
    return Markup(base64.b64encode(gzip_ng.compress(content, compresslevel=6, mtime=0)).decode())


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(ASSETS / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "STATUS_LABELS": STATUS_LABELS,
        "format_example_name": format_example_name,
        "read_asset": lambda name: Markup((ASSETS / name).read_text("utf-8")),
    }
    environment.filters |= {
        "counted": format_count,
        "figure": _format_figure,
        "listed": format_list,
        "number": "{:,}".format,
        "percent": _format_percent,
        "ranges": format_ranges,
        "shorten": shorten_text,
        "size": format_size,
    }
    return environment


def _format_figure(value: float | None, precision: str = "#.4g") -> str:
    if value is None or not math.isfinite(value):
        return "n/a"
    return format(value, precision) if value else "0"


def _format_percent(share: float) -> str:
    """Never rounds some to none, or nearly all to all."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}".replace(".0%", "%")
