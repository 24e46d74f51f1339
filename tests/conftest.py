import os

import pytest
from hypothesis import HealthCheck, settings

# Tests run in a process for each core already.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Triton reads this on import; `make test-gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def hub():
    from testbed.hub import LoopbackHub

    with LoopbackHub() as running:
        yield running


@pytest.fixture
def serve(hub):
    """Gives a directory a URL."""

    def publish(directory):
        repo = f"test/{abs(hash(directory))}"
        hub.publish(repo, directory)
        return hub.get_directory_url(repo)

    return publish
