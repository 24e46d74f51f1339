"""The loopback Hub in a process of its own, so that it shares no interpreter with its client."""

import pickle
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import IO, Any, cast

from testbed.hub import LoopbackHub


@contextmanager
def serve_in_process(directories: Mapping[str, Path], **settings: Any) -> Iterator[LoopbackHub]:
    """Use like `LoopbackHub`, from one thread. Values are pickled, so a rule can be no lambda."""
    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as child:
        assert child.stdin and child.stdout
        _send_value(
            child.stdin, ({repo: path.absolute() for repo, path in directories.items()}, settings)
        )
        yield cast(LoopbackHub, _RemoteHub(child.stdin, child.stdout))


class _RemoteHub:
    def __init__(self, calls: IO[bytes], results: IO[bytes]) -> None:
        vars(self).update(_calls=calls, _results=results)

    def __getattr__(self, name: str) -> Any:
        if callable(getattr(LoopbackHub, name, None)):
            return partial(self._call, name)
        return self._apply(attrgetter(name))

    def __setattr__(self, name: str, value: Any) -> None:
        self._call("__setattr__", name, value)

    def _call(self, name: str, *args: Any, **keywords: Any) -> Any:
        return self._apply(methodcaller(name, *args, **keywords))

    def _apply(self, function: Any) -> Any:
        _send_value(self._calls, function)
        result = pickle.load(self._results)
        if isinstance(result, Exception):
            raise result
        return result


def _send_value(pipe: IO[bytes], value: Any) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


def _serve_calls() -> None:
    """Apply the parent's calls to a Hub until the parent closes the pipe, or dies."""
    directories, settings = pickle.load(sys.stdin.buffer)
    with LoopbackHub(directories, **settings) as hub, suppress(EOFError):
        while True:
            function = pickle.load(sys.stdin.buffer)
            try:
                result = function(hub)
            except Exception as error:
                result = error
            _send_value(sys.stdout.buffer, result)


if __name__ == "__main__":
    _serve_calls()
