import pytest

from testbed.checkpoints import write_glm_pair
from testbed.hub import LoopbackHub
from testbed.project import Project


@pytest.fixture
def pair(tmp_path):
    """Layers 1 and 2, of ten experts each. An expert has 221 KB in the source."""
    return write_glm_pair(
        tmp_path / "the model", layers=2, experts=10, hidden=512, inner=256, model_type="synthetic"
    )


@pytest.fixture
def hub(pair):
    with LoopbackHub({"org/source": pair.source, "org/reference": pair.reference}) as hub:
        yield hub


@pytest.fixture
def project(tmp_path, hub):
    """Half of the experts, from the Hub, with a part for each layer and a space in every path."""
    return Project(
        tmp_path / "my project",
        hub.env,
        source="org/source",
        reference="org/reference",
        assignment={"1": [0, 1, 4, 6, 9], "2": [2, 3, 5, 7, 8]},
        part_size=1,
        verify={"device": "cpu"},
    )
