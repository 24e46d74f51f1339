import json

import pytest

from testbed.stages import run_target


@pytest.fixture
def prune(tmp_path):
    """Runs the `pruned` target in this process."""

    def run_stages(source, assignment, results="results", **config):
        if assignment != "all":
            (tmp_path / "kept.json").write_text(json.dumps(assignment))
            assignment = tmp_path / "kept.json"
        config |= {"source": source, "results": tmp_path / results, "assignment": assignment}
        return run_target("pruned", **config)

    return run_stages
