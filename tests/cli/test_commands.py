import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import ROOT, image_folder, same_arrays, save_image, small_job_file, stripes, write

import netwright
from netwright.data.datasets.sources import open_dataset
from netwright.spec.data_source import DataSource


@pytest.fixture
def run(cli):
    small_job_file()
    return cli("train small.yaml --out run --json").json


def test_train_test_and_predict(cli, run):
    assert (run["steps"], run["workers"], run["accuracy"], run["findings"]) == (20, 1, 1, [])
    assert cli("test run --json").json["accuracy"] == 1
    ran = cli("predict run --top 2 --json", image_folder(count=3))
    assert [answers[0]["name"] for answers in ran.json["results"]] == ["bottom", "middle", "top"]
    assert "minus 75, divided by 50" in ran.err


def test_the_demo(cli):
    ran = cli("demo --steps 2 --set solver.log=1")
    assert "images/s" in ran.out
    assert "predict runs/fashion" in ran.out


def test_runs_get_new_folders_and_resume_takes_the_last(cli):
    small_job_file()
    folders = [
        cli(f"train small.yaml --json {more}").json["run"] for more in ("", "--steps 3", "--resume")
    ]
    assert folders == ["runs/small", "runs/small-2", "runs/small-2"]


def test_overwrite_replaces_a_run_and_nothing_else(cli, run):
    write("run/notes.txt", "mine")
    assert cli("train small.yaml --out run --json", status=2).codes == ["run-exists"]
    cli("train small.yaml --out run --overwrite --set solver.lr=fast", status=2)
    assert Path("run/weights.safetensors").exists()
    cli("train small.yaml --out run --overwrite --steps 2")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [
        "step-00000002.safetensors"
    ]
    assert Path("run/notes.txt").exists()
    cli("train small.yaml --overwrite --out", write("mine/job.yaml", "").parent, status=2)


def test_a_diverging_run_exits_with_1(cli):
    small_job_file(lr=1e30)
    ran = cli("train small.yaml --json", status=1)
    assert ran.codes == ["non-finite"]
    assert 0 < ran.json["steps"] < 20


@pytest.mark.parametrize(
    "line",
    [
        "train gone.yaml",
        "train train.npz",
        "train .",
        "train small.yaml --steps many",
        "train small.yaml --set lr",
        "train small.yaml --set solver.lr=[",
        "train small.yaml --device abacus",
        "train small.yaml --plugin gone.py",
        "train small.yaml --weights small.yaml",
        "train small.yaml --out small.yaml/run",
        "test small.yaml",
        "predict small.yaml small.yaml",
        "show small.yaml --shape data=big",
        "convert small.yaml small.yaml",
        "convert small.yaml out.doc",
        "convert small.yaml out.ckpt",
        "data get nothing",
        "data pack train.npz train.npz",
        "init small.yaml",
        "singa -conf small.yaml",
        "fly",
    ],
)
def test_a_refusal_exits_with_2_and_still_prints_an_object(cli, line):
    small_job_file()
    (finding,) = [
        f for f in cli(f"{line} --json", status=2).json["findings"] if f["severity"] == "error"
    ]
    assert list(finding) == ["severity", "code", "layer", "file", "line", "message", "fix"]


def test_users_text_stays_text(cli):
    write("a.yaml", 'inputs: {x: [1, 2]}\nlayers: [{relu: {name: "[/red]:smile:\\e[2J"}}]')
    assert r"[/red]:smile:\x1b[2J" in cli("show a.yaml").out


def test_map_replaces_a_prefix(cli):
    small_job_file()
    shutil.move("train.npz", write("here/note", "").parent)
    line = "train small.yaml --set data.train.source=/their/disk/train.npz"
    assert "--map" in cli(line, status=2).err
    cli(f"{line} --map /their/disk=here")


def test_a_plugin(cli):
    job, plugin = ROOT / "examples" / "plugin.yaml", ROOT / "examples" / "plugin.py"
    cli("train --steps 2 --out run", job, "--plugin", plugin)
    assert "SqueezeExcite1.squeeze.weight" in netwright.load("run").weights()
    (fault,) = cli("show --json", job, "--plugin", write("bad.py", "x = 1\nx / 0"), status=2).json[
        "findings"
    ]
    assert (fault["file"], fault["line"]) == ("bad.py", 2)


def test_show(cli):
    shown = cli("show --json --shape data=2x1x8x8", small_job_file()).json
    assert shown["parameters"] == (4 * 9 + 4) + 4 * 4 + (64 * 3 + 3)
    assert shown["multiply_adds"] == 2 * (64 * 4 * 9 + 64 * 3)


def test_bench_names_the_kernels(cli, any_size):
    timed = cli("bench --repeats 1 --device cpu --json", small_job_file()).json["operations"]
    assert timed[0]["layers"] == ["conv1", "batch_norm1", "relu1"]
    assert (timed[0]["kernel"], timed[0]["multiply_adds"]) == ("direct", 2 * 8 * 64 * 4 * 9)
    assert all(each["forward"] > 0 and each["backward"] > 0 for each in timed)


@pytest.mark.parametrize("out", ["net.yaml", "net.safetensors", "net.ckpt"])
def test_convert_proves_its_work(cli, run, out):
    assert cli(f"convert run {out} --json").json["relative_error"] < 1e-6


def test_convert_without_weights_writes_the_job(cli):
    assert cli("convert --json", small_job_file(), "out.yaml").json["files"] == ["out.yaml"]
    assert same_arrays(*(netwright.load(job).weights() for job in ("small.yaml", "out.yaml")))


@pytest.mark.parametrize("line", ["test b.yaml", "predict b.yaml a.png", "convert b.yaml c.yaml"])
def test_a_renamed_layer_is_refused(cli, run, line):
    save_image("a.png", np.zeros((8, 8)))
    write("b.yaml", Path("run/job.yaml").read_text().replace("dense1", "head"))
    fault = cli(f"{line} --weights run --json", status=2).json["findings"][-1]
    assert fault["layer"] == "head"
    assert "dense1.weight" in fault["fix"]


@pytest.mark.parametrize("classes", [("top", "a: b", '#"c"'), ("3", "10", "7")])
def test_init_writes_a_job_that_learns(cli, classes):
    made = cli("init --json --out jobs/mine.yaml", image_folder(count=60, classes=classes)).json
    assert (made["train"], made["val"]) == (51, 9)
    assert cli("train jobs/mine.yaml --set solver.epochs=6 --out run --json").json["accuracy"] == 1
    assert netwright.load("run").classify(stripes(1)[0])[0][0]["name"] == classes[0]
    assert cli("init images --json --out jobs/mine.yaml", status=2).codes == ["file-exists"]


def test_pack_and_mean(cli):
    cli("data pack --size 4x6", image_folder(), "store.bin")
    values, labels = open_dataset(DataSource(source="store.bin")).read(np.arange(30))
    assert values.shape == (30, 1, 4, 6)
    assert list(labels) != sorted(labels) == [0] * 10 + [1] * 10 + [2] * 10
    assert cli("data mean store.bin mean.bin --json").json["std"] == pytest.approx([values.std()])
    assert open_dataset(DataSource(source="mean.bin")).sample(0)[0] == pytest.approx(values.mean(0))


def test_data_show(cli):
    drawn = cli("data show --count 4 --phase test --json", small_job_file()).json
    assert drawn["labels"] == [0, 1, 2, 0]
    first = cv2.imread("batch.png")[:96:12, :96:12, 0]
    assert np.corrcoef(first.ravel(), stripes(21, seed=21)[0][0].ravel())[0, 1] > 0.999
