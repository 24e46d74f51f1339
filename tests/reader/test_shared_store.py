"""`Checkpoint` reads what the workflow has fetched."""

import pytest
import torch

from hotslice import Checkpoint
from tests.pipeline.conftest import hub, workspace  # noqa: F401


@pytest.mark.parametrize("target", ["all", "pruned"])
def test_experts_of_a_workflow_run_need_no_request(workspace, hub, target):  # noqa: F811
    workspace.run(target)
    local = Checkpoint(workspace.source)
    with Checkpoint("org/source", cache=workspace.results / "store") as remote:
        hub.reset()
        for layer, experts in workspace.kept.items():
            for key in ((layer, e, name) for e in experts for name in ("gate", "up", "down")):
                assert torch.equal(remote.get_expert(*key), local.get_expert(*key))
        assert not hub.log

        remote.get_expert(1, 7, "up")  # Not selected.
        assert hub.log.bytes_served
