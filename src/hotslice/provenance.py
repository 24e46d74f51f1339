"""Which code produced a result."""

import shutil
import subprocess
from pathlib import Path
from typing import TypedDict


class GitState(TypedDict):
    commit: str | None
    dirty: bool | None


def read_git_state(file: Path) -> GitState:
    """The state of the repository that tracks `file`; both fields are None if none does."""

    def run_git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(file.parent), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.stdout.strip() if done.returncode == 0 else ""

    # An environment often lies, untracked, inside some other project's repository.
    if not shutil.which("git") or not run_git("ls-files", "--", file.name):
        return {"commit": None, "dirty": None}
    changes = run_git("status", "--porcelain", "--untracked-files=no")
    return {"commit": run_git("rev-parse", "HEAD") or None, "dirty": bool(changes)}
