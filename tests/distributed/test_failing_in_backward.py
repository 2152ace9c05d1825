"""A worker that fails while buckets are under way ends, and the others report that it is lost."""

import os
import subprocess
import sys

import pytest
from helpers import write

from netwright.io.environment import WorkerEnv

SCRIPT = """
    import os
    import sys

    import numpy as np
    import torch

    import netwright
    from netwright.distributed import buckets

    mishap, first = sys.argv[1:]
    buckets.BUCKET_SIZE = 8


    def fail(gradient):
        if mishap == "dies":
            os._exit(1)
        raise ZeroDivisionError


    layers = [{"dense": 8}, first, {"dense": 8}, first, {"dense": 8}, {"dense": 3}, "cross_entropy"]
    trainer = netwright.Trainer(
        {"inputs": {"data": [8, 4], "label": [8]}, "layers": layers}, engine="reference"
    )
    if torch.distributed.get_rank() == 1:
        trainer.train_step.engine.tensors["dense2.weight"].register_hook(fail)
    try:
        trainer.step({"data": np.eye(8, 4), "label": np.zeros(8)})
    except netwright.TrainingFault as fault:
        print(fault.findings[0].code)
    except ZeroDivisionError:
        print("raised")
"""


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("layer", ["relu", "batch_norm"])
@pytest.mark.parametrize("mishap", ["dies", "raises"])
def test_nobody_waits_for_the_timeout(mishap, layer, size, tmp_path):
    command = [sys.executable, write("worker.py", SCRIPT), mishap, layer]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    common = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    envs = (WorkerEnv(rank, size, rank, size, rendezvous_dir=tmp_path) for rank in range(size))
    workers = [
        subprocess.Popen(command, env=common | env.environment(), stdout=subprocess.PIPE, text=True)
        for env in envs
    ]
    try:
        printed = [worker.communicate(timeout=120)[0].strip() for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert printed.pop(1) == ("raised" if mishap == "raises" else "")
    assert printed == ["worker-lost"] * (size - 1)
    assert [worker.returncode for worker in workers] == [0, mishap == "dies", 0][:size]
