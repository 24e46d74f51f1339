"""The links, paths and defaults that the manual's prose gives."""

import re
from operator import attrgetter

import pytest
import yaml

from hotslice.cli.flags import iter_flags
from hotslice.pipeline.schema import Config
from testbed.project import ROOT
from tests.manual.pages import PAGES, read_prose

REPOSITORY_PATH = re.compile(
    r"(?<![\w/])(?:benchmarks|config|envs|profiles|scripts|src|testbed|tests|workflow)/[\w./-]*\w"
)


def list_anchors(page):
    """The anchors that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_has_a_target(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.is_file()
        assert not anchor or anchor in list_anchors(target)


@pytest.mark.parametrize("page", PAGES)
def test_every_repository_path_and_module_exists(page):
    prose = read_prose(page)
    for path in REPOSITORY_PATH.findall(prose):
        assert (ROOT / path).exists()
    for package, module in re.findall(r"python -m (benchmarks|testbed)\.(\w+)", prose):
        assert (ROOT / package / f"{module}.py").exists()


def test_the_readme_links_to_every_page():
    readme = read_prose("README.md")
    assert [page for page in PAGES[1:] if f"]({page})" not in readme] == []


def test_the_documented_defaults_are_the_schemas():
    documented = dict(
        re.findall(r"^\| `([\w.]+)` \| `([^`]+)` \|", read_prose("docs/config.md"), re.M)
    )
    for flag in iter_flags():
        if (default := attrgetter(flag.key)(Config())) is not None and default != {}:
            assert yaml.safe_load(documented[flag.key]) == default, flag.key
