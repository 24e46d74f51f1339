"""The manual's pages and their fenced code blocks."""

import re
from typing import NamedTuple

from testbed.project import ROOT

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
FENCED_BLOCK = re.compile(r"^ *```(\w*) ?(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


class Block(NamedTuple):
    language: str
    file_name: str  # follows the language, as in "yaml my.yaml"
    content: str


def read_blocks(page):
    return [Block(*groups) for groups in FENCED_BLOCK.findall((ROOT / page).read_text())]


def read_prose(page):
    return FENCED_BLOCK.sub("", (ROOT / page).read_text())
