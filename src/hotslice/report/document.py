"""report.json, which is composed of one section for each kind of result."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

FORMAT_VERSION = 1

SectionName = Literal["verification", "audit", "calibration", "pruned", "exported"]


class Section(msgspec.Struct):
    """`summary` is written to report.json. `charts` is used only by the page."""

    name: SectionName
    summary: dict[str, Any]
    charts: dict[str, Any] = {}
    provenance: dict[str, Any] = {}


def build_document(sections: Sequence[Section]) -> dict[str, Any]:
    """The verification's keys are at the top level. Any other section is under its name."""
    document: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for section in sections:
        if section.name == "verification":
            document |= section.summary
        else:
            origin = {key: section.provenance[key] for key in ("created", "source", "reference")}
            document[section.name] = section.summary | origin
    return document | {"provenance": sections[0].provenance}
