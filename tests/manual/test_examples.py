"""Every fenced block of the manual, run in the order of its page."""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest
from huggingface_hub import constants

from testbed import s3
from testbed.hub import LoopbackHub
from testbed.project import ROOT
from tests.manual.fixtures import write_repositories, write_user_files
from tests.manual.pages import PAGES, read_blocks
from tests.manual.shell import run_line

# These tests run each page's `python` blocks, and compare the output that the page shows.
PYTHON_TESTS = {
    "README.md": "tests/reader/test_manual.py",
    "docs/library.md": "tests/reader/test_manual.py",
    "docs/training.md": "tests/training/test_manual.py",
    "docs/weight-checker.md": "tests/live/test_manual.py",
}


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    return write_repositories(tmp_path_factory.mktemp("repositories"))


@pytest.fixture
def user_directory(page, repositories, tmp_path, monkeypatch):
    """The working directory, with the Hub and S3 on loopback."""
    with ExitStack() as stack:
        hub = stack.enter_context(LoopbackHub(repositories))
        hub.publish("org/model", repositories["org/model"], "v1")
        environment = hub.env
        if any("s3://" in block.content for block in read_blocks(page)):
            if not s3.EXECUTABLE:
                pytest.skip("SeaweedFS's `weed` is not on PATH")
            server = stack.enter_context(s3.serve_s3())
            server.upload_directory(repositories["org/model"], "glm")
            environment |= server.env
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        # huggingface_hub has read these variables on import.
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for name in ("HF_HUB_CACHE", "HF_TOKEN_PATH"):
            monkeypatch.setattr(constants, name, environment[name])
        monkeypatch.chdir(tmp_path)
        write_user_files(tmp_path, repositories)
        yield tmp_path


def normalize_line(line):
    """The figures of a real model differ from those of the tiny one."""
    return " ".join(re.sub(r"\d[\d,.]*( ([KMG]B|bytes))?", "0", line).split())


@pytest.mark.parametrize("page", [page for page in PAGES if read_blocks(page)])
def test_every_example_runs(page, user_directory):
    blocks, output = read_blocks(page), ""
    for index, block in enumerate(blocks):
        if block.file_name:
            assert any(block.file_name in later.content for later in blocks[index + 1 :])
            (user_directory / block.file_name).write_text(block.content)
        elif block.language == "sh":
            output = "".join(run_line(line) for line in block.content.splitlines() if line)
        elif block.language == "python":
            assert Path(page).name in (ROOT / PYTHON_TESTS[page]).read_text()
        elif block.language != "text":
            pytest.fail(f"No test runs this block. Give it a file name, and use it:\n{block}")
        elif blocks[index - 1].language != "python":
            printed = {normalize_line(line) for line in ["", *output.splitlines()]}
            for line in block.content.splitlines():
                assert normalize_line(line) in printed, output


@pytest.mark.parametrize(
    "line", ["curl localhost", "pip install '.[gpu]'", "make tset", "hotslice fetch a/b --kep 2"]
)
def test_a_wrong_or_unknown_command_fails(line):
    with pytest.raises(AssertionError):
        run_line(line)
