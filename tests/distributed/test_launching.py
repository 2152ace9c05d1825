"""Starting workers from the command line, and what happens when one of them ends."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CASES,
    CORPUS,
    error,
    image_folder,
    metrics,
    needs_corpus,
    same_arrays,
    small_job,
    write,
)

import netwright
from netwright.cli.worker import WorkerResult
from netwright.findings import finding
from netwright.formats.dialects import read_job
from netwright.formats.native.folder import RunFolder
from netwright.io.environment import launcher_id
from netwright.train.signals import handling

if sys.platform != "linux":
    pytest.skip("reads /proc, and sends signals that Windows lacks", allow_module_level=True)
NETWRIGHT = [sys.executable, "-m", "netwright"]
TRAIN = "train job.yaml --plugin mishap.py --json"
MISHAP = """
    import os
    from pathlib import Path

    import torch

    import netwright

    with open("pids", "a") as file:
        print(os.getpid(), file=file)


    @netwright.layer("Mishap")
    class Mishap(torch.nn.Module):
        '''At its 13th step, worker 1 sends the signal that the file `mishap` plans.'''

        steps = 0

        def forward(self, x):
            Mishap.steps += self.training
            if Mishap.steps == 13 and os.environ.get("RANK") == "1" and Path("mishap").exists():
                number, target = Path("mishap").read_text().split()
                Path("mishap").unlink()
                own = {os.readlink(fd) for fd in Path("/proc/self/fd").iterdir() if fd.exists()}
                tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
                rows = [row.split() for t in tables if t.exists() for row in t.open()]
                listening = [r[1] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in own]
                Path("listening").write_text(" ".join(listening))
                os.kill(os.getpid() if target == "self" else os.getppid(), int(number))
            return x
"""


@pytest.fixture
def job():
    write("mishap.py", MISHAP)
    job = small_job(checkpoint=5, check=False, steps=30)
    write("job.yaml", json.dumps(job | {"layers": ["Mishap", *job["layers"]]}))


def planned(number, target="self"):
    write("mishap", f"{number.value} {target}")


def weights(run):
    return netwright.load(run).weights()


def flat(run):
    return np.concatenate([x.ravel() for x in weights(run).values()])


def survivors():
    def lives(pid):
        with suppress(FileNotFoundError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"

    return [
        pid for pid in Path("pids").read_text().split() if lives(pid) and int(pid) != os.getpid()
    ]


def test_a_killed_worker_is_restarted(cli, job):
    cli(f"{TRAIN} --out one")
    planned(signal.SIGKILL)
    result = cli(f"{TRAIN} --workers 2 --restarts 1").json
    assert (result["steps"], result["workers"], result["run"]) == (30, 2, "runs/small")
    (lost,) = (found for found in result["findings"] if found["code"] == "worker-lost")
    assert lost["severity"] == "warning"
    assert lost["message"].startswith("worker 1 of 2 was killed by signal 9")
    assert error(flat("runs/small"), flat("one")) < 1e-4
    assert [line["step"] for line in metrics("runs/small")] == [5, 10, 15, 20, 25, 30, 30]
    assert set(re.findall(r"(\w+):", Path("listening").read_text())) == {"0100007F"}  # 127.0.0.1
    assert survivors() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "was killed"), (signal.SIGSTOP, "did not answer for 9 s")],
)
def test_a_lost_worker_ends_the_run(cli, job, number, cause):
    planned(number)
    ran = cli(f"{TRAIN} --workers 3 --out run --set cluster.timeout=9", status=1)
    (lost,) = (found for found in ran.json["findings"] if found["severity"] == "error")
    assert lost["message"].startswith(f"worker 1 of 3 {cause}")
    assert survivors() == []
    assert cli(f"{TRAIN} --out run --resume --workers 1").json["steps"] == 30


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_the_workers_save_and_end_with_their_supervisor(job, number):
    planned(number, "parent")
    command = [*NETWRIGHT, *TRAIN.split(), "--workers=2", "--out=run", "--set=solver.steps=100000"]
    command.append("--set=solver.checkpoint=0")
    with handling([signal.SIGHUP], signal.SIG_DFL):  # in case the tests run under `nohup`
        ran = subprocess.run(command, capture_output=True, timeout=200)
    assert ran.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert b"Traceback" not in ran.stderr
    assert len(list(Path("run/checkpoints").iterdir())) == 1
    time.sleep(1)  # they close their output before they are gone
    assert survivors() == []


@pytest.mark.slow
def test_a_fault_is_told_once_and_can_be_reproduced(job):
    with np.load("train.npz") as stored:
        data, label = np.float32(stored["data"]), stored["label"]
    data[23] = np.nan
    np.savez("train.npz", data=data, label=label)
    command = [
        *NETWRIGHT,
        *TRAIN.split(),
        "--workers=2",
        "--restarts=1",
        "--set=data.shuffle=false",
    ]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 1
    assert len(re.findall("error: .* on worker 1 holds NaN", ran.stderr)) == 1
    assert "restart" not in ran.stderr
    again = subprocess.run(
        json.loads(ran.stdout)["reproduce"].split(), capture_output=True, text=True
    )
    assert "holds NaN" in again.stderr


@pytest.mark.slow
def test_two_nodes_under_torchrun_end_where_an_unbroken_run_does(cli, job):
    cli(f"{TRAIN} --workers 2 --out unbroken")
    planned(signal.SIGKILL)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint={address}"]
    command += ["--local-addr=127.0.0.1", *NETWRIGHT[1:], *TRAIN.split()]
    own = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    own["OMP_NUM_THREADS"] = "1"
    nodes = [subprocess.Popen(command, env=os.environ | own, stdout=subprocess.PIPE) for _ in "ab"]
    try:
        printed = b"".join(node.communicate(timeout=400)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    assert not Path("mishap").exists()
    assert b'"steps": 30, "workers": 2' in printed
    assert list(Path("runs").iterdir()) == [Path("runs/small")]
    assert same_arrays(weights("runs/small"), weights("unbroken"))
    assert metrics("runs/small") == metrics("unbroken")


@pytest.mark.slow
def test_a_restart_before_any_checkpoint_begins_where_the_run_did(cli, monkeypatch):
    write("job.yaml", json.dumps(small_job(check=False)))
    cli("train job.yaml --steps 5 --out first")
    cli(command := "train first --steps 7 --out second --json")
    unbroken = metrics("second")
    shutil.rmtree("second/checkpoints")
    RunFolder(Path("second")).launchers.write_text(launcher_id())
    restarted = {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RESTART_COUNT": "1"}
    for name, value in (restarted | {"MASTER_ADDR": "unused"}).items():
        monkeypatch.setenv(name, value)
    assert "no-checkpoint" in cli(command).codes
    assert metrics("second") == unbroken


@pytest.fixture
def stand_in(job, monkeypatch):
    """Has the supervisor start a shell script in the place of each worker."""

    def start(script):
        write("worker.sh", f"#!/bin/sh\n{script}\n").chmod(0o700)
        monkeypatch.setattr(sys, "executable", str(Path("worker.sh").absolute()))

    return start


def test_a_second_ctrl_c_is_no_lost_worker(cli, stand_in):
    stand_in("trap '' TERM; while kill -INT $PPID; do sleep 0.3; done")
    assert cli(f"{TRAIN} --restarts 1", status=130).codes == []


def test_findings_from_before_a_restart_are_kept(cli, stand_in):
    found = [finding("no-effect", "early", severity="warning"), finding("worker-lost", "cut off")]
    write("0.json", json.dumps(asdict(WorkerResult(1, {}, found))))
    write("1.json", json.dumps(asdict(WorkerResult(0, {}, []))))
    stand_in('cp $TORCHELASTIC_RESTART_COUNT.json "$NETWRIGHT_RENDEZVOUS_DIR/result-0.json"')
    assert sorted(cli(f"{TRAIN} --restarts 1").codes) == ["no-effect", "worker-lost"]


@pytest.fixture(params=[1, pytest.param(2, marks=pytest.mark.slow)])
def workers(request, monkeypatch):
    """A launcher that has started only one gives the same result, and is quicker."""
    if request.param == 1:
        for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "unused"}.items():
            monkeypatch.setenv(name, value)
    return request.param


def test_caffes_batch_is_that_of_each_gpu(cli, workers):
    shutil.copytree(CASES / "caffe" / "sgd_step_lenet", ".", dirs_exist_ok=True)
    start = "caffe train -solver solver.prototxt -weights init.caffemodel --json"
    two = cli(f"{start} -gpu 0,1").json
    one = cli(f"{start} --set solver.accumulate=2").json
    assert two["workers"] == workers
    assert error(flat(two["run"]), flat(one["run"])) < 1e-5
    assert list(Path().glob("*_iter_8.solverstate"))


def write_darknet_classifier():
    net = "[net]\nbatch=4\nsubdivisions=2\nwidth=8\nheight=8\nchannels=3\nmax_batches=3\n"
    write("a.cfg", f"{net}[connected]\noutput=3\nactivation=linear\n[softmax]\n")
    write("list.txt", "\n".join(map(str, image_folder().glob("*/*.png"))))
    write("a.names", "top\nmiddle\nbottom\n")
    write("a.data", "classes=3\ntrain=list.txt\nlabels=a.names\nbackup=kept\nsavelast=2\n")


def test_darknets_batch_is_that_of_each_gpu(cli, workers):
    write_darknet_classifier()
    result = cli("darknet classifier train a.data a.cfg -gpus 0,1 --json").json
    assert (result["workers"], read_job(Path(result["run"], "job.yaml")).data.train[0].batch) == (
        workers,
        4,
    )
    assert np.fromfile("kept/a_final.weights", "<u4", 4)[3] == 3 * 4  # iterations x the cfg's batch


def test_darknets_backups_go_between_one_gpu_and_several(cli, workers):
    write_darknet_classifier()
    train = "darknet classifier train a.data a.cfg"
    cli(f"{train} --steps 4")
    two = cli(f"{train} kept/a_last.weights -gpus 0,1 --steps 6 --set solver.log=1 --json").json
    assert [line["step"] for line in metrics(two["run"])] == [5, 6]
    assert re.findall(r"^(\d+), ", cli(f"{train} kept/a_last.weights --steps 7").out, re.M) == ["7"]

    cli("train --resume --steps 7", two["run"])
    trainer = netwright.Trainer(two["run"])
    trainer.step()
    trainer.net.save("later.weights")
    assert np.fromfile("later.weights", "<u4", 4)[3] == 8 * 4


def test_more_workers_than_the_memory_holds_are_refused(cli, job):
    assert cli(f"{TRAIN} --workers 100000", status=2).codes == ["too-large"]


@pytest.mark.slow
@needs_corpus
@pytest.mark.parametrize("name", ["hybrid", "cudnn_hybrid"])
def test_singas_hybrid_examples_train(cli, name):
    random = np.random.default_rng(0)
    np.savez(
        "all.npz",
        data=random.integers(256, size=(100, 3, 32, 32), dtype=np.uint8),
        label=np.arange(100) % 10,
    )
    for dataset in ("train", "test"):
        cli(f"data pack all.npz examples/cifar10/{dataset}_data.bin")
    cli("data mean all.npz examples/cifar10/image_mean.bin")
    conf = shutil.copy(CORPUS / f"singa/v0.3.0-rc3/examples/cifar10/{name}.conf", ".")
    results = [
        cli(f"singa -conf {conf} --steps 3 --set solver.test.batches=1 --json {more}").json
        for more in ("", "--set cluster.workers=1")
    ]
    assert [result["workers"] for result in results] == [2, 1]
    assert error(*(flat(result["run"]) for result in results)) < 1e-5
