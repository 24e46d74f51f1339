import os
import subprocess
import sys

from testbed.project import ROOT


def run_two_ranks(module, directory):
    """Run a module in two processes, each given its rank and the directory,
    joined over loopback."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, "-m", module, str(rank), directory], cwd=ROOT, env=env)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
