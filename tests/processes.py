"""Two processes under torchrun, with gloo on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def torchrun(*arguments, program=("-m", "fastdil")):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*launcher, *rendezvous, *program, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | loopback, cwd=ROOT, capture_output=True, text=True, timeout=300
    )


def print_threads():
    """For a process that has left its group. Only Linux lists them."""
    print("threads:", *(path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")))


def assert_clean_exit(result):
    """Both processes end with `print_threads`. A thread of gloo's that is left aborts only some exits."""
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("threads:") == 2
    assert "gloo" not in result.stdout
