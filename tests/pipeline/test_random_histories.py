"""Random sequences of edits, runs, kills and accidents never give a wrong result with exit 0.

HOTSLICE_TEST_STEPS sets the number of steps in each history, and HOTSLICE_TEST_SEEDS their count.
"""

import json
import os
import random
import shutil
import sys
import time
import traceback
from collections import Counter

import pytest

from hotslice.errors import HotsliceError
from testbed import faults
from testbed.project import Project
from tests.pipeline.workspace import EXPERT_COUNT, flip_byte, set_times

STEP_COUNT = int(os.environ.get("HOTSLICE_TEST_STEPS", 30))
SEED_COUNT = int(os.environ.get("HOTSLICE_TEST_SEEDS", 2))
SUCCESS, REFUSED, KILLED = 0, 1, 9
USER_FILES = ("notes.txt", "logs/index.log", "experts/mine.json", "pruned/notes/mine.txt")
EDITABLE_FILES = ("pruned/README.md", "pruned/config.json", "selection.tsv", "report.json")


def run_in_child(workspace, target, kill_after=None):
    """Exits abruptly before the file operation number `kill_after`, as SIGKILL would."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    operations = iter(range(kill_after or sys.maxsize))

    def count_operation(event, _):
        if event in ("os.rename", "os.link", "os.remove") and next(operations, None) is None:
            os._exit(KILLED)

    sys.addaudithook(count_operation)
    try:
        workspace.run(target)
    except HotsliceError as error:
        (workspace.directory / "error.txt").write_text(str(error))
        os._exit(REFUSED)
    except BaseException:
        traceback.print_exc()
        os._exit(70)
    os._exit(SUCCESS)


class History:
    def __init__(self, workspace, seed):
        self.workspace, self.random = workspace, random.Random(seed)
        self.user_files, self.counts = {}, Counter()
        self.published = None  # the selection of an undamaged `pruned/`
        self.clean_tables = {}

    def edit_selection(self):
        count = self.random.choice([len(self.workspace.kept[1])] * 3 + [2, 3])
        self.workspace.kept = {
            layer: sorted(self.random.sample(range(EXPERT_COUNT), count))
            if len(ids) != count or self.random.random() < 0.5
            else ids
            for layer, ids in self.workspace.kept.items()
        }

    def edit_config(self):
        key, values = self.random.choice(
            [
                ("pruned", [{"keep_experts": True}, {"keep_experts": False}]),
                ("part_size", [1, "8GB"]),
                ("reference", [None, "org/reference", self.workspace.reference]),
                ("verify", [{"seed": 1}, {"seed": 2}]),
                ("store_size", [0, "1GB"]),
            ]
        )
        self.workspace.config[key] = self.random.choice(values)

    def copy_results(self):
        copy = self.workspace.directory / f"copy-{self.counts.total()}"
        copy_file = self.random.choice([shutil.copy, shutil.copy2])
        shutil.copytree(self.workspace.results, copy, copy_function=copy_file)
        self.workspace.results = copy

    def change_timestamps(self):
        now = time.time()
        times = [lambda _: now + 3600, lambda _: 1, lambda _: now + self.random.uniform(-99, 99)]
        set_times(self.workspace.results, self.random.choice(times))

    def flip_a_byte(self):
        results = self.workspace.results
        patterns = (
            "experts/*.safetensors",
            "pruned*/*.safetensors",
            "store/**/*.*",
            "parts/**/*.*",
            "state/*.json",
        )
        paths = sorted(filter(os.path.getsize, results.glob(self.random.choice(patterns))))
        if paths := [path for path in paths if path.is_file()]:
            path = self.random.choice(paths)
            flip_byte(path, self.random.randrange(1 << 30))
            self.published = None if path.parent == self.workspace.model else self.published

    def write_user_file(self):
        name = self.random.choice(USER_FILES + EDITABLE_FILES)
        path = self.workspace.results / name
        is_editable = name in EDITABLE_FILES
        if (path if is_editable else self.workspace.results / name.split("/")[0]).exists():
            path.parent.mkdir(exist_ok=True)
            self.user_files[name] = f"mine {self.counts.total()}"
            path.write_text(self.user_files[name])
            self.published = None if name == "pruned/config.json" else self.published

    def kill(self):
        self.finish_run(
            "pruned", run_in_child(self.workspace, "pruned", self.random.randint(1, 250))
        )

    def run_with_server_faults(self):
        transient = faults.one_in(10, seed=self.random.randrange(1000))
        permanent = faults.always(faults.status(402), after=self.random.randrange(20))
        self.workspace.hub.fault = self.random.choice([transient, permanent])
        self.run()
        self.workspace.hub.fault = None

    def run(self):
        target = self.random.choice(["pruned"] * 4 + ["all", "all", "plan", "regions"])
        self.finish_run(target, run_in_child(self.workspace, target))

    def run_snakemake(self):
        workspace, target = self.workspace, self.random.choice(["pruned", "all"])
        project = Project(
            workspace.directory / "project", workspace.hub.env, **workspace.build_config()
        )
        result = project.run(target, check=False)
        assert "Traceback" not in result.output, result.output
        (workspace.directory / "error.txt").write_text(result.output)
        self.finish_run(target, result.status)

    def finish_run(self, target, status):
        workspace = self.workspace
        self.counts[f"exit {status}"] += 1
        assert status in (SUCCESS, REFUSED, KILLED)
        if status == SUCCESS and target in ("all", "pruned"):
            self.check_outputs(target)
        elif status == KILLED:
            self.published = None  # The kill may have come just before or after publication.
        elif self.published:
            workspace.assert_model(self.published)
        if status != KILLED or workspace.model.exists():
            for name, text in self.user_files.items():
                assert (workspace.results / name).read_text() == text
        if status == REFUSED:
            self.resolve_refusal((workspace.directory / "error.txt").read_text())

    def resolve_refusal(self, message):
        """Only an edited file or the server may stop a run. The user moves such a file away."""
        names = [name for name in self.user_files if f"{name} was modified" in message]
        assert names or "egress" in message, message
        for name in names:
            (self.workspace.results / name).unlink()
            del self.user_files[name]
            self.published = None

    def check_outputs(self, target):
        workspace = self.workspace
        if target == "pruned":
            workspace.assert_model()
            self.published = workspace.kept
        if target == "all" or workspace.config.get("pruned", {}).get("keep_experts", True):
            workspace.assert_experts()
        assert read_tables(workspace.results) == self.run_cleanly()

    def run_cleanly(self):
        workspace = self.workspace
        key = json.dumps(
            [workspace.kept, *map(workspace.config.get, ("reference", "verify"))], default=str
        )
        if key not in self.clean_tables:
            results, fault = workspace.results, workspace.hub.fault
            workspace.results = workspace.directory / f"clean-{len(self.clean_tables)}"
            workspace.hub.fault = None
            assert run_in_child(workspace, "all") == SUCCESS
            self.clean_tables[key] = read_tables(workspace.results)
            workspace.results, workspace.hub.fault = results, fault
        return self.clean_tables[key]


def read_tables(results):
    return [
        (results / n).read_text() for n in ("selection.tsv", "verification.tsv", "checksums.json")
    ]


STEP_WEIGHTS = {
    History.run: 6,
    History.edit_selection: 3,
    History.edit_config: 3,
    History.flip_a_byte: 3,
    History.kill: 3,
    History.write_user_file: 2,
    History.run_with_server_faults: 1,
    History.copy_results: 1,
    History.change_timestamps: 1,
    History.run_snakemake: 1,
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_every_successful_run_equals_a_clean_one(workspace, seed):
    history = History(workspace, seed)
    workspace.run()  # In this process, so that the children inherit its imports.
    for step in history.random.choices(list(STEP_WEIGHTS), STEP_WEIGHTS.values(), k=STEP_COUNT):
        print(step.__name__, flush=True)
        history.counts[step.__name__] += 1
        step(history)
    while (status := run_in_child(workspace, "pruned")) != SUCCESS:
        history.finish_run("pruned", status)
    history.finish_run("pruned", status)
    print(dict(history.counts))
