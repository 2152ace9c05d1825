"""Nothing is lost: a run that is stopped in any way ends where an unbroken one does."""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import metrics, refused, same_arrays, small_job, small_job_file

import netwright
from netwright import Trainer


def same_run(first, second):
    files = ["weights.safetensors", "best.safetensors", "metrics.jsonl"]
    return all(Path(first, file).read_bytes() == Path(second, file).read_bytes() for file in files)


def started(*arguments, until):
    command = [sys.executable, "-m", "netwright", "train", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    while not until():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)
    return process


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "adadelta"])
def test_save_and_go_on(optimizer):
    trainer = Trainer(small_job(optimizer=optimizer))
    for _ in range(9):
        trainer.step()
    trainer.save("saved")
    again = Trainer("saved")
    assert [again.step() for _ in range(9)] == [trainer.step() for _ in range(9)]
    assert same_arrays(again.net.weights(), trainer.net.weights())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_signal_loses_nothing(name, cli):
    number = signal.Signals[name]
    is_kill = number == signal.SIGKILL
    job = small_job_file(
        steps=5000, schedule="cosine", checkpoint=7 * is_kill, test={"every": 9, "batches": 1}
    )
    log = Path("broken/metrics.jsonl")
    process = started(
        job, "--out", "broken", "--seed", 5, until=lambda: log.exists() and log.stat().st_size > 500
    )
    assert "another process" in cli("train broken --resume", status=2).err
    process.send_signal(number)
    said, _ = process.communicate()
    assert process.returncode == (-number if is_kill else 128 + number)
    assert is_kill or "train broken --resume" in said
    assert list(Path("broken/checkpoints").glob("step-*"))
    assert not Path("broken/weights.safetensors").exists()

    stop = metrics("broken")[-1]["step"] + 30
    assert "Resuming" in cli("train small.yaml --out broken --resume --steps", stop).out
    cli("train small.yaml --out whole --seed 5 --steps", stop)
    assert same_run("broken", "whole")


def test_ctrl_c_in_python_saves_and_then_interrupts():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    @netwright.layer("Interrupt")
    class Interrupt(torch.nn.Module):
        def forward(self, x):
            if self.training:
                signal.raise_signal(signal.SIGINT)
            return x

    job = small_job(check=False)
    job["layers"].insert(0, "Interrupt")
    with pytest.raises(KeyboardInterrupt):
        Trainer(job, out="run").run()
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [
        "step-00000001-interim.safetensors"
    ]


def test_steps_stops_early_without_changing_the_schedule(cli):
    small_job_file(schedule="cosine")
    cli("train small.yaml --out parts --steps 7")
    cli("train parts --resume")
    cli("train small.yaml --out whole")
    assert same_run("parts", "whole")


def test_the_loss_scale_and_the_pinned_layers_are_resumed(said):
    job = small_job(precision="fp16", loss_scale=2.0**30, check=False)
    trainer = Trainer(job)
    trainer.net.set_weights({"conv1.weight": 1e5 * trainer.net.weights()["conv1.weight"]})
    trainer.step()
    trainer.save("saved")
    again, new_fp32_layers = Trainer("saved"), list(said)
    assert [again.step() for _ in range(3)] == [trainer.step() for _ in range(3)]
    assert again.train_step.state == trainer.train_step.state
    assert new_fp32_layers == said
    assert new_fp32_layers[0].layer == "conv1"


def test_a_resumed_run_rolls_back_as_an_unbroken_one_does(cli, monkeypatch):
    monkeypatch.setattr("netwright.train.recovery.STEPS_BETWEEN_STATES", 4)
    schedule = {"type": "step", "every": 13, "gamma": 2e3}
    small_job_file(steps=18, schedule=schedule, on_fault="rollback")
    cli("train small.yaml --out parts --steps 13")
    ran = cli("train parts --resume --json")
    assert "to step 8" in ran.json["findings"][1]["message"]
    cli("train small.yaml --out whole")
    assert same_run("parts", "whole")


def test_a_damaged_checkpoint_gives_way_to_the_one_before(said):
    Trainer(small_job(checkpoint=8), out="run").run()
    shutil.copytree("run", "whole")
    last = Path("run/checkpoints/step-00000020.safetensors")
    last.write_bytes(last.read_bytes()[:-10])
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    Trainer("run", out="run").run()
    assert [finding.code for finding in said] == ["damaged-file"]
    assert same_run("run", "whole")


def test_only_the_newest_timed_checkpoints_stay():
    Trainer(small_job(checkpoint={"every": 8, "minutes": 1e-9}), out="run").run()
    steps = sorted(int(path.name[5:13]) for path in Path("run/checkpoints").iterdir())
    assert steps == [8, 16, 18, 19, 20]


def test_a_finished_run_can_be_lengthened():
    Trainer(small_job(), out="run").run()
    Trainer(small_job(), resume=True, out="run", settings={"solver.steps": 30}).run()
    assert metrics("run")[-1]["step"] == 30


def test_weights_are_no_checkpoint():
    Trainer(small_job(), out="run").run()
    assert (
        refused(Trainer, small_job(), resume="run/weights.safetensors")[0].code == "no-checkpoint"
    )
