"""Waiting for a condition that another thread or process makes true."""

import time
from collections.abc import Callable


def wait_until(condition: Callable[[], object], timeout: float = 8) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
