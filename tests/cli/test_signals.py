"""What SIGHUP and Ctrl-C do to a run, under `train` and under `caffe train`."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import CASES, small_job

import netwright
from netwright.cli.progress import Display
from netwright.train import signals

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGHUP")
CAFFE = "caffe train --solver solver.prototxt --engine reference --set solver.check=false"


@pytest.fixture(autouse=True)
def lenet():
    """A Caffe job of eight steps, started as from a terminal and not under `nohup`."""
    shutil.copytree(CASES / "caffe" / "sgd_step_lenet", ".", dirs_exist_ok=True)
    with signals.handling(signals.HANGUPS, signal.SIG_DFL):
        yield


@pytest.fixture
def send_at_step_3(monkeypatch):
    def plan(name):
        def on_step_end(self, trainer, step, loss):
            if step == 3:
                assert signal.getsignal(signal.Signals[name]) != signal.SIG_DFL
                signal.raise_signal(signal.Signals[name])

        monkeypatch.setattr(Display, "on_step_end", on_step_end)

    return plan


def snapshots():
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path().glob("*.solverstate"))


def test_train_saves_and_ends_when_its_terminal_closes(cli, send_at_step_3):
    send_at_step_3("SIGHUP")
    cli("train solver.prototxt --out run --engine reference", status=129)
    assert Path("run/checkpoints/step-00000003-interim.safetensors").exists()
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL


def test_train_goes_on_under_nohup(cli, send_at_step_3):
    send_at_step_3("SIGHUP")
    with signals.handling(signals.HANGUPS, signal.SIG_IGN):
        assert cli("train solver.prototxt --engine reference --json").json["steps"] == 8


def test_a_program_keeps_its_own_handler():
    @netwright.layer("HangUp")
    class HangUp(torch.nn.Module):
        def forward(self, x):
            if self.training:
                signal.raise_signal(signal.SIGHUP)
            return x

    job, heard = small_job(check=False, steps=3), []
    job["layers"].insert(0, "HangUp")
    with signals.handling(signals.HANGUPS, lambda number, _: heard.append(number)):
        assert netwright.Trainer(job, engine="reference").run()["steps"] == 3
    assert heard == [signal.SIGHUP] * 3


def test_a_stop_on_any_worker_outranks_a_snapshot_on_another():
    requests = []
    with pytest.raises(signals.Stopped), signals.deferred(lambda own: requests.append(own) or own):
        signal.raise_signal(signal.SIGHUP)
    with (
        signals.choosing({signal.SIGINT: "snapshot"}),
        pytest.raises(signals.Stopped) as stopped,
        signals.deferred(lambda own: max(own, *requests), pytest.fail) as check,
    ):
        signal.raise_signal(signal.SIGINT)
        check()
    assert stopped.value.number == signal.SIGHUP


@pytest.mark.parametrize(
    ("name", "flags", "status", "saved"),
    [
        ("SIGHUP", "", 0, [3, 8]),
        ("SIGHUP", "--sighup_effect stop", 129, [3]),
        ("SIGHUP", "-sighup_effect=none", 0, [8]),
        ("SIGINT", "", 130, [3]),
        ("SIGINT", "-sigint_effect snapshot", 0, [3, 8]),
        ("SIGINT", "--sigint_effect=none", 0, [8]),
        ("SIGTERM", "--sigint_effect=none", 143, [3]),
    ],
)
def test_caffe_heeds_its_effects(cli, send_at_step_3, name, flags, status, saved):
    send_at_step_3(name)
    log = cli(f"{CAFFE} {flags}", status=status).err
    assert snapshots() == saved
    assert log.endswith("Optimization stopped early.\n" if status else "Optimization Done.\n")


def test_a_snapshot_on_request_changes_no_result_and_comes_under_nohup_too(cli, send_at_step_3):
    cli(CAFFE)
    undisturbed = Path("snap_iter_8.caffemodel").read_bytes()
    send_at_step_3("SIGHUP")
    with signals.handling(signals.HANGUPS, signal.SIG_IGN):
        cli(CAFFE)
    assert snapshots() == [3, 8]
    assert Path("snap_iter_8.caffemodel").read_bytes() == undisturbed


@pytest.mark.slow
def test_the_supervisor_passes_a_request_for_a_snapshot_on():
    line = f"{CAFFE} --gpu 0,1 --steps 1000000 --set solver.log=5"
    command = [sys.executable, "-m", "netwright", *line.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(", loss =" in line for line in process.stderr)
            process.send_signal(signal.SIGHUP)
            assert any("Snapshotting solver state" in line for line in process.stderr)
            assert any(", loss =" in line for line in process.stderr)
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == 143
    assert len(snapshots()) == 2
