import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import error, noise, refused, small_job, small_job_file, write

from netwright import Trainer, TrainingFault

BATCH = {"x": noise(6, 4), "label": np.arange(6) % 3}
NET = {
    "inputs": {"x": [6, 4], "label": [6]},
    "layers": [{"dense": 5}, "relu", {"dense": 3}, "cross_entropy"],
}


def lines(run):
    return [json.loads(line) for line in Path(run, "monitor.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("solver", "tolerance"),
    [({}, 1e-5), ({"accumulate": 3}, 1e-5), ({"precision": "fp16", "loss_scale": 1e9}, 5e-3)],
    ids=str,
)
def test_the_numbers_are_those_of_plain_pytorch(solver, tolerance):
    trainer = Trainer(NET | {"solver": {"lr": 0.5} | solver}, monitor=1)
    own = {name: torch.tensor(x, requires_grad=True) for name, x in trainer.net.weights().items()}
    hidden = (torch.tensor(BATCH["x"]) @ own["dense1.weight"].T + own["dense1.bias"]).relu()
    hidden.retain_grad()
    scores = hidden @ own["dense2.weight"].T + own["dense2.bias"]
    torch.nn.functional.cross_entropy(scores, torch.tensor(BATCH["label"])).backward()
    trainer.step(BATCH)

    rows, weight = {(r["name"], r["kind"]): r for r in trainer.monitored}, own["dense1.weight"]
    assert len(rows) == len(trainer.monitored) == 4 * 2 + 4 * 3
    for key, x in {
        ("relu1", "output"): hidden,
        ("relu1", "output_gradient"): hidden.grad,
        ("dense1.weight", "weight"): weight,
        ("dense1.weight", "gradient"): weight.grad,
        ("dense1.weight", "update"): -0.5 * weight.grad,
    }.items():
        x = x.detach().double().numpy()
        want = [x.mean(), x.std(), abs(x).mean(), abs(x).max(), np.mean(x == 0)]
        got = [rows[key][name] for name in ("mean", "std", "mean_abs", "max_abs", "zeros")]
        assert got == pytest.approx(want, abs=tolerance * abs(x).max()), key
    ratio = (0.5 * weight.grad.norm() / weight.norm()).item()
    assert rows["dense1.weight", "update"]["ratio"] == pytest.approx(ratio, tolerance)
    assert rows["dense1.bias", "update"]["ratio"] is None


def test_it_changes_no_result_even_with_a_careless_statistic():
    plain, watched = Trainer(small_job()), Trainer(small_job(), monitor=lambda x: x.zero_().sum())
    assert watched.run()["loss"] == pytest.approx(plain.run()["loss"], rel=1e-4)
    assert error(*(each.net.weights()["conv1.weight"] for each in (watched, plain))) < 1e-5
    assert {row["step"] for row in watched.monitored} == set(range(20))
    assert not plain.monitored


def test_cadence_pattern_and_statistic():
    monitor = {"every": 8, "pattern": r"^conv|dense1\.bias", "statistic": lambda x: x.abs().max()}
    trainer = Trainer(small_job(), monitor=monitor, out="run")
    trainer.run()
    rows = trainer.monitored
    assert lines("run") == rows
    assert {row["step"] for row in rows} == {0, 8, 16}
    assert {row["name"] for row in rows} == {"conv1", "conv1.weight", "conv1.bias", "dense1.bias"}
    assert all(row["value"] == row["max_abs"] for row in rows)


def test_the_command_line_shows_a_table_and_a_resumed_run_repeats_no_line(cli):
    small_job_file(checkpoint=4)
    ran = cli("train small.yaml --out whole --monitor 2:dense")
    assert "update/weight" in ran.out
    assert "dense1.weight" in ran.out
    assert "conv1" not in ran.out
    cli("train small.yaml --out parts --monitor 2:dense --steps 7")
    Path("parts/checkpoints/step-00000007.safetensors").unlink()
    cli("train parts --resume")
    assert lines("parts") == lines("whole")


def test_the_step_of_a_fault_is_kept_with_null_for_what_is_not_finite():
    trainer = Trainer(NET | {"layers": [{"dense": 5}, "log", *NET["layers"][2:]]}, monitor="1")
    with pytest.raises(TrainingFault):
        trainer.step(BATCH)
    means = {row["name"]: row["mean"] for row in trainer.monitored if row["kind"] == "output"}
    assert [name for name, mean in means.items() if mean is not None] == ["dense1"]


@pytest.mark.parametrize(
    ("monitor", "code"),
    [
        ("often", "bad-option"),
        ("5:(", "bad-value"),
        (-1, "bad-value"),
        ({"evry": 1}, "unknown-field"),
        ({"statistic": "mean"}, "bad-value"),
        (lambda x: x, "bad-value"),
    ],
)
def test_a_bad_monitor_is_refused(monitor, code):
    assert refused(lambda: Trainer(NET, monitor=monitor).step(BATCH))[0].code == code


def test_a_pattern_that_matches_nothing_is_pointed_out(said):
    Trainer(NET, monitor="1:dnese1")
    assert [(found.code, found.fix) for found in said] == [("no-effect", "did you mean 'dense1'?")]


def test_caffes_debug_info_turns_it_on():
    write("net.prototxt", """
        layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 6 dim: 4 } } }
        layer {
          name: "ip" type: "InnerProduct" bottom: "x" top: "ip" loss_weight: 1
          inner_product_param { num_output: 2 }
        }
    """)  # fmt: skip
    solver = 'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" display: 2 debug_info: true'
    trainer = Trainer(write("solver.prototxt", solver))
    for _ in range(4):
        trainer.step({"x": BATCH["x"]})
    assert {(row["step"], row["layer"]) for row in trainer.monitored} == {(0, "ip"), (2, "ip")}


def test_tensorboard_gets_the_metrics_and_the_monitor(cli):
    pytest.importorskip("tensorboardX")
    cli("train --out run --tensorboard --monitor 10:conv1", small_job_file())
    (events,) = Path("run/tensorboard").iterdir()
    for tag in (b"train/loss", b"test/accuracy", b"update/conv1.weight/ratio"):
        assert tag in events.read_bytes()
