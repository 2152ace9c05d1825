"""Memory that does not suffice, and a disk that is full."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import metrics, noise, refused, same_arrays, small_job, small_job_file, write

import netwright
from netwright.io import hdf5, memory_limit
from netwright.io.environment import RENDEZVOUS_DIR
from netwright.model.footprint import Footprint
from netwright.model.memory import require_memory
from netwright.model.opening import open_model

resource = pytest.importorskip("resource")
GB, FROZEN = 10**9, {"lr_scale": 0}


@pytest.fixture
def machine(monkeypatch):
    """It has 2 GB, and none of it is taken."""
    room = memory_limit.MemoryLimit(2 * GB, 0, "this machine has", is_shared=True)
    monkeypatch.setattr(memory_limit, "limits", lambda: [room])


def wide_job(batch, depth=8, **solver):
    """Each layer's output takes 1 MB a sample."""
    job = small_job(**solver)
    job["data"]["batch"] = batch
    hidden = [{"conv": {"filters": 1, "kernel": 1}}, "relu"] * depth
    job["layers"] = [{"upsample": 64}, *hidden, "global_pool", {"dense": 3}, "cross_entropy"]
    return job


def training_footprint(job, workers=1):
    return Footprint.of_training(open_model(job, "train").graph("train"), workers)


def advised(found):
    return int(re.search(r"a batch of (\d+) would fit", found.fix)[1])


def test_training_keeps_what_inference_frees(machine):
    job = wide_job(512)
    (found,) = refused(netwright.Trainer(job, out="run").run)
    assert (found.code, Path("run").exists()) == ("too-large", False)
    assert f'"solver.accumulate": {512 // advised(found)}' in found.fix
    assert 0.1 * GB < training_footprint(job).lower_bound(advised(found)) < GB
    require_memory(Footprint(open_model(job, "test").graph("test")))


@pytest.mark.parametrize("command", ["train", "bench", "check", "test --weights w.safetensors"])
def test_each_command_names_a_batch_that_fits(command, cli, machine):
    netwright.load(small_job_file()).save("w.safetensors")
    changes = "--set data.batch=10000000 --set data.shuffle=true --set solver.test.batches=1"
    found = cli(f"{command} small.yaml {changes} --json", status=2).json["findings"][0]
    assert (found["code"], found["file"]) == ("too-large", "--set data.batch")
    assert "would fit: --set data." in found["fix"]


def test_a_net_without_data_may_be_too_large_to_train(machine, monkeypatch):
    monkeypatch.setattr("netwright.diagnose.probing.Probing.findings", lambda *_, **__: ())
    job = {"inputs": {"x": [512, 1, 8, 8], "label": None}, "layers": wide_job(1)["layers"]}
    assert [(found.code, found.severity) for found in netwright.check(job)] == [
        ("too-large", "note")
    ]


def test_what_is_fed_counts_and_not_what_the_file_declares(machine):
    trainer = netwright.Trainer(wide_job(10**6, depth=1), engine="reference")
    assert trainer.step({"data": np.ones((1, 1, 8, 8)), "label": [0]}) > 0
    assert trainer.test()["loss"] > 0  # on 21 records
    many = {"data": np.ones((4000, 1, 8, 8)), "label": np.zeros(4000)}
    for call in (trainer.step, trainer.net.predict):
        assert "a batch of 4000" in refused(call, many)[0].message


@pytest.mark.parametrize(("optimizer", "copies"), [("sgd", 3), ("adam", 4)])
def test_gradients_and_the_updaters_state_count(optimizer, copies, machine):
    job = {"inputs": {"x": [1, 20_000], "label": None}, "solver": {"optimizer": optimizer}}
    job["layers"] = [{"dense": 10_000}, "cross_entropy"]
    (found,) = refused(netwright.Trainer, job)
    assert (found.layer, f"at least {0.8 * copies:.1f} GB" in found.message) == ("dense1", True)


def test_frozen_layers_keep_nothing():
    job = wide_job(1)
    whole = training_footprint(job).lower_bound(1)
    job["layers"][1:17:2] = [
        {"conv": {"filters": 1, "params": {"weight": FROZEN, "bias": FROZEN}}}
    ] * 8
    assert training_footprint(job).lower_bound(1) < whole / 4


def test_workers_share_the_batch_and_their_machine(machine, monkeypatch):
    footprint = training_footprint(wide_job(512), workers=4)
    require_memory(footprint)
    for name, value in {
        "RANK": 0,
        "WORLD_SIZE": 4,
        "LOCAL_WORLD_SIZE": 4,
        RENDEZVOUS_DIR: ".",
    }.items():
        monkeypatch.setenv(name, str(value))
    assert "each of this machine's 4 workers" in refused(require_memory, footprint)[0].message


def test_on_cuda_the_devices_memory_counts(machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (7 * GB, 8 * GB))
    require_memory(training_footprint(wide_job(512)), gpu := torch.device("cuda:0"))
    (found,) = refused(require_memory, training_footprint(wide_job(4096)), gpu)
    assert "cuda:0 has 8 GB" in found.message


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/jobs/7/step", "jobs/7/memory.max"),
        ("5:cpu:/\n4:memory:/jobs/7", "memory/jobs/7/memory.limit_in_bytes"),
    ],
)
def test_a_control_groups_limit_holds_for_those_below(groups, file):
    write("jobs/memory.max", "max")
    write("others/memory.max", "1")
    write(file, "5000\n")
    assert memory_limit.group_limit(groups, Path()) == 5000


@contextmanager
def limited(kind, size):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems ignore the limit")
def test_ulimit_counts(monkeypatch):
    monkeypatch.setattr(memory_limit, "_shared_memory", lambda: 10**15)
    with limited(resource.RLIMIT_AS, 10**12):
        (found,) = refused(require_memory, training_footprint(wide_job(10**6)))
    assert "`ulimit -v` leaves" in found.message


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["tuned", "reference"])
def test_the_advised_batch_trains_under_a_real_limit(engine):
    write("job.yaml", json.dumps(wide_job(4096, steps=2)))

    def train(*more):
        command = [
            sys.executable,
            "-m",
            "netwright",
            "train",
            "job.yaml",
            "--engine",
            engine,
            *more,
        ]
        with limited(resource.RLIMIT_AS, 4 * GB):
            return subprocess.run(command, capture_output=True, text=True)

    batch = re.search(r"would fit: --set (\S+),", train().stderr)[1]
    assert train("--set", batch).returncode == 0


@pytest.mark.parametrize("engine", ["tuned", "reference"])
def test_the_least_is_no_more_than_autograd_keeps(engine):
    job = small_job()
    job["layers"][4:4] = [{"conv": 8}, "mish", "lrn", "flatten"]
    trainer, kept = netwright.Trainer(job, engine=engine, settings={"data.batch": 32}), {}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        trainer.step()
    footprint = training_footprint(job)
    assert 0.3 < (footprint.lower_bound(32) - footprint.lower_bound(0)) / sum(kept.values()) < 1


def files_in(folder="."):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def on_a_full_disk(cli, command, room):
    """No file may grow beyond `room` bytes. Gives the name of the one that would have."""
    # Python would leave the bytecode of what it imports meanwhile cut short.
    with mock.patch("sys.dont_write_bytecode", True), limited(resource.RLIMIT_FSIZE, room):
        found = cli(f"{command} --json", status=2).json["findings"][-1]
    assert (found["code"], "make room" in found["fix"]) == ("unwritable-file", True)
    assert not list(Path().rglob("*.partial"))
    return Path(found["file"]).name


def test_a_run_goes_on_after_its_checkpoint_found_no_room(cli, capsys):
    job = small_job(steps=4, checkpoint=2, check=False)
    job["layers"].insert(-2, {"dense": 500})
    netwright.Trainer(job, out="whole").run()
    cli(f"train {write('job.yaml', json.dumps(job))} --out run --steps 2")
    before = files_in("run/checkpoints")
    assert on_a_full_disk(cli, "train run --resume", 200_000).startswith("step-00000004")
    assert files_in("run/checkpoints") == before
    cli("train run --resume")
    assert same_arrays(*(netwright.load(run).weights() for run in ("run", "whole")))


def test_a_run_goes_on_after_its_metrics_found_no_room(cli):
    job = small_job(steps=60, log=1, check=False) | {"layers": [{"dense": 3}, "cross_entropy"]}
    netwright.Trainer(job, out="whole").run()
    command = f"train {write('job.yaml', json.dumps(job))} --out run"
    with mock.patch("netwright.report.run_report.write_net_and_samples"):
        assert on_a_full_disk(cli, command, 3500) == "metrics.jsonl"
    cli("train run --resume")
    assert metrics("run")[-1] == metrics("whole")[-1]
    assert len(metrics("run")) == len(metrics("whole")) - 1  # the line that found no room


@pytest.mark.parametrize(
    "out", ["a.yaml", "a.safetensors", "a.caffemodel", "a.h5", "a.params", "a.ckpt"]
)
def test_convert_leaves_the_file_that_was_there(out, cli):
    netwright.load(small_job_file()).save("w.safetensors")
    write(out, "earlier")
    before = files_in()
    on_a_full_disk(cli, f"convert small.yaml {out} --weights w.safetensors --overwrite", 500)
    assert files_in() == before


def test_hdf5_output_keeps_the_rows_that_found_room():
    path, rows = Path("a.h5"), noise(8, 1000)
    for anew in (True, False):
        hdf5.append(path, {"data": rows}, anew=anew)
    size = path.stat().st_size
    assert size < 1.1 * 2 * rows.nbytes + 2**14
    with limited(resource.RLIMIT_FSIZE, size + 1000):
        (found,) = refused(hdf5.append, path, {"data": rows}, anew=False)
    assert found.code == "unwritable-file"
    assert np.array_equal(hdf5.read(path)["data"], np.r_[rows, rows])


def test_a_job_and_its_weights_are_replaced_together(cli):
    job = {"inputs": {"x": [1, 2]}, "layers": [{"dense": 2}], "classes": ["a" * 2000, "b"]}
    netwright.load(job).save("in.yaml")
    write("out.safetensors", "earlier")
    assert on_a_full_disk(cli, "convert in.yaml out.yaml --overwrite", 1000) == "out.yaml"
    assert Path("out.safetensors").read_text() == "earlier"


@pytest.mark.parametrize(
    "command", ["pack train.npz a_lmdb", "pack train.npz a.rec", "mean train.npz a.npy"]
)
def test_data_commands_leave_nothing_half_written(command, cli):
    small_job()
    before = files_in()
    on_a_full_disk(cli, f"data {command}", 200)
    assert files_in() == before
