"""Several workers against one. The checks are in on_each_worker.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from netwright.distributed.process_group import detecting_lost_workers
from netwright.io.environment import WorkerEnv

CHECKS = Path(__file__).with_name("on_each_worker.py")


@pytest.mark.parametrize(
    ("size", "marks"),
    [(2, "not slow"), *(pytest.param(n, "", marks=pytest.mark.slow) for n in (2, 3))],
)
def test_on_each_worker(size, marks, tmp_path):
    workers = []
    for rank in range(size):
        command = [sys.executable, "-m", "pytest", CHECKS, "-x", "-q", "-m", marks]
        command += ["-p", "no:cacheprovider", "--basetemp", tmp_path / str(rank)]
        own = WorkerEnv(rank, size, rank, size, rendezvous_dir=tmp_path).environment()
        own |= {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        with Path(f"{rank}.log").open("w") as log:
            workers.append(subprocess.Popen(command, env=os.environ | own, stdout=log))
    statuses = [worker.wait() for worker in workers]
    assert statuses == [0] * size, "".join(log.read_text() for log in Path().glob("*.log"))


def test_a_full_gpu_is_no_lost_worker():
    with pytest.raises(torch.OutOfMemoryError), detecting_lost_workers(1):
        raise torch.OutOfMemoryError("CUDA out of memory")
