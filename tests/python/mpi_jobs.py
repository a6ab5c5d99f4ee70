"""Jobs under a real mpirun, on this machine's shared memory."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from runs import Finished

from zerodrift import _engine

PLUGIN = Path(_engine.__file__).with_name("libzerodrift_mpi.so")
TIME_LIMIT_SECONDS = 120
_TOOLS = Path(__file__).parents[2] / "tools"

needs_mpi = pytest.mark.skipif(
    not (shutil.which("mpirun") and PLUGIN.exists()),
    reason="Open MPI is not installed, or zerodrift was built without it",
)

MPIRUN = [
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--timeout", str(TIME_LIMIT_SECONDS), "--mca", "pml", "ob1"),
]
_SHARED_MEMORY = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]


def run(words, site=PLUGIN.parents[1], **environment):
    """`site` is the folder from which the process imports zerodrift."""
    environment["PYTHONPATH"] = os.pathsep.join([str(site), str(_TOOLS)])
    done = subprocess.run(
        list(map(str, words)),
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT_SECONDS + 10,
        check=False,
    )
    assert "time limit for job execution" not in done.stderr + done.stdout, "the job hung"
    return Finished(done.returncode, done.stdout, done.stderr)


def mpirun(ranks, words):
    return run([*MPIRUN, *_SHARED_MEMORY, "-n", ranks, *words])
