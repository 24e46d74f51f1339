"""What the workflow's tests ask of a run."""

import subprocess

from testbed.checkpoints import list_expert_tensors, read_raw
from testbed.project import HOTSLICE, CommandResult

# Every run that changes anything ends with these.
CLOSING = {"report", "verdict", "all"}


def read_selected_tensors(project, source):
    names = list_expert_tensors(source, project.config["assignment"])
    return {name: tensor for name, tensor in read_raw(source).items() if name in names}


def count_selected_bytes(project, source):
    return sum(len(tensor["data"]) for tensor in read_selected_tensors(project, source).values())


def assert_exact(project, source):
    expected = read_selected_tensors(project, source)
    assert read_raw(project.results / "experts") == expected
    assert project.read_json("experts/model.safetensors.index.json")["weight_map"].keys() == set(
        expected
    )
    subprocess.run(
        ["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=project.results, check=True
    )


def assert_one_message(outcome, *phrases):
    messages = [line for line in outcome.output.splitlines() if line.startswith("hotslice: ")]
    assert outcome.status != 0
    assert "Traceback" not in outcome.output
    assert len(messages) == 1, outcome.output
    assert all(phrase in messages[0] for phrase in phrases), messages[0]


def run_hotslice(project, *arguments, **options):
    done = subprocess.run(
        [HOTSLICE, *map(str, arguments)],
        cwd=project.directory,
        env=project.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        **options,
    )
    return CommandResult(done.returncode, done.stdout)


def snapshot_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in files}
