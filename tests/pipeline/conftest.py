import pytest
from huggingface_hub import constants

from testbed.hub import LoopbackHub
from tests.pipeline.workspace import Workspace


@pytest.fixture
def hub(monkeypatch):
    """A loopback Hub that this process uses too."""
    with LoopbackHub() as running:
        for name, value in running.env.items():
            monkeypatch.setenv(name, value)
        # huggingface_hub read the environment when it was imported.
        monkeypatch.setattr(constants, "ENDPOINT", running.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", running.env["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", running.env["HF_TOKEN_PATH"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield running


@pytest.fixture
def workspace(tmp_path, hub):
    return Workspace(tmp_path, hub)
