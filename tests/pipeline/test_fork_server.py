"""A forked job behaves as the same script does when it starts Python itself."""

import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from testbed.polling import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="jobs fork only on Linux")

# It stands for Snakemake: it owns the server, and lives until its standard input closes.
OWNER = """
import sys
from pathlib import Path
from hotslice.pipeline.job_commands import JobCommands

commands = JobCommands()
commands.start_server("common")
print(commands.format_command(Path(sys.argv[1], "job.py"), Path("my results")), flush=True)
sys.stdin.read()
"""
REPORT = """
import os, sys
facts = [sys.argv[1:], os.environ["VARIABLE"], "hotslice.pipeline.script" in sys.modules]
with open("facts", "w") as file:
    file.write(repr(facts))
os._exit(7)
"""


class Owner:
    def __init__(self, directory):
        self.directory = directory
        self.process = psutil.Popen(
            [sys.executable, "-c", OWNER, directory],
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            text=True,
        )
        self.command = self.process.stdout.readline().strip()
        (self.server,) = self.process.children()

    def start_job(self, source):
        (self.directory / "job.py").write_text(source)
        return subprocess.Popen(
            f"exec env VARIABLE=é {self.command} part", shell=True, cwd=self.directory
        )


@pytest.fixture
def owner(tmp_path):
    owner = Owner(tmp_path)
    yield owner
    owner.process.communicate()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_job_has_its_arguments_its_environment_and_the_preloaded_modules(owner, tmp_path):
    assert owner.start_job(REPORT).wait() == 7
    assert (tmp_path / "facts").read_text() == "[['my results', 'part'], 'é', True]"


def test_a_job_starts_python_itself_once_the_server_has_died(owner, tmp_path):
    owner.server.kill()
    wait_until(lambda: not is_alive(owner.server), timeout=60)
    assert owner.start_job(REPORT).wait() == 7
    assert (tmp_path / "facts").read_text() == "[['my results', 'part'], 'é', False]"


def test_a_job_starts_python_itself_if_no_socket_can_be_made(tmp_path, monkeypatch):
    (directory := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    source = OWNER.replace("sys.stdin.read()", "")
    command = subprocess.check_output([sys.executable, "-c", source, tmp_path], text=True)
    (tmp_path / "job.py").write_text(REPORT)
    assert subprocess.call(f"VARIABLE=a {command}", shell=True, cwd=tmp_path) == 7
    assert not any(directory.iterdir())


def test_a_killed_job_and_a_faulty_one_fail(owner):
    assert owner.start_job("import os; os.kill(os.getpid(), 9)").wait() == 128 + 9
    assert owner.start_job("raise ValueError('a fault')").wait() == 1
    assert "ValueError: a fault" in owner.process.communicate()[1]


def test_a_job_is_terminated_with_its_client(owner, tmp_path):
    pid_file = tmp_path / "pid"
    source = f"import os, time; os.symlink(str(os.getpid()), {str(pid_file)!r}); time.sleep(600)"
    client = owner.start_job(source)
    wait_until(pid_file.is_symlink, timeout=60)
    job = psutil.Process(int(pid_file.readlink().name))
    client.kill()
    client.wait()
    wait_until(lambda: not is_alive(job), timeout=60)


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_server_and_its_socket_end_with_their_owner(owner, is_killed):
    (address,) = (Path(word) for word in owner.command.split() if word.endswith("/common"))
    assert address.parent.parent == Path(tempfile.gettempdir())
    assert address.parent.stat().st_mode & 0o077 == 0
    if is_killed:
        owner.process.send_signal(signal.SIGKILL)
    owner.process.communicate()
    wait_until(lambda: not is_alive(owner.server), timeout=60)
    assert not address.parent.exists()
