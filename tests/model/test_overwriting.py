"""A command replaces only an earlier output of its kind, and never a file that it reads."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import CASES, image_folder, refused, save_image, small_job, small_job_file, write

import netwright
from netwright.data.containers import lmdb
from netwright.formats import dialects
from netwright.formats.native import writer
from netwright.io import hdf5
from netwright.model import output_kinds
from netwright.model.overwriting import Destination, reason_to_keep


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("project"))
        job = small_job(steps=2, check=False)
        job["layers"] = [{"dense": 3}, "cross_entropy"]
        write("small.yaml", json.dumps(job))
        netwright.Trainer("small.yaml", out="run", engine="reference").run()
        image_folder(count=6)
    return folder


@pytest.fixture(autouse=True)
def in_project(project, in_scratch_folder):
    shutil.copytree(project, ".", dirs_exist_ok=True)


@pytest.fixture
def refuses(cli):
    """Holds a command to one refusal, and to leaving every file as it was."""

    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    def call(line, code="file-exists"):
        before = files()
        found = cli(f"{line} --json", status=2).json["findings"]
        (error,) = (each for each in found if each["severity"] == "error")
        assert (error["code"], files()) == (code, before)
        return error["message"]

    return call


WEIGHTS = [f"a{suffix}" for suffix in dialects.WEIGHT_WRITERS if suffix != ".conv.N"]
OUTPUTS = [
    *((f"convert run {name} --no-verify", name) for name in ["a.yaml", "a.onnx", *WEIGHTS]),
    ("convert run a.onnx --no-verify --int8", "a.onnx"),
    ("convert run a.yaml --no-verify", "a.safetensors"),
    ("convert run a.yml --no-verify --mean mean.npy", "a.mean.npy"),
    ("data pack images a.bin", "a.bin"),
    ("data pack images a.rec", "a.rec"),
    ("data pack images a.rec", "a.idx"),
    ("data pack images a_lmdb", "a_lmdb/data.mdb"),
    ("data pack images images/a.rec", "images/a.rec"),
    *((f"data mean images a.{x}", f"a.{x}") for x in ("npy", "csv", "binaryproto", "bin")),
    ("data show small.yaml", "batch.png"),
    ("data show small.yaml --out a.jpg", "a.jpg"),
    ("report run --out a.html", "a.html"),
    ("report run", "run/report.html"),
]


@pytest.mark.parametrize(("line", "file"), OUTPUTS)
def test_an_output_replaces_its_like_and_nothing_else(line, file, cli, refuses):
    np.save("mean.npy", np.ones((1, 8, 8), np.float32))
    write(file, "my notes")
    refuses(line)
    cli(f"{line} --overwrite")
    assert Path(file).read_bytes() != b"my notes"
    cli(line)


def test_every_weights_format_has_a_kind():
    assert output_kinds.WEIGHTS.keys() == dialects.WEIGHT_WRITERS.keys()


def test_files_of_the_right_format_from_elsewhere_stay(refuses):
    safetensors.numpy.save_file({"x": np.ones(2)}, "theirs.safetensors")
    shutil.copy("run/weights.safetensors", "kept.safetensors")
    shutil.copy(next(CASES.glob("caffe/*/*.caffemodel")), "theirs.caffemodel")
    hdf5.write(Path("theirs.h5"), {"data": np.ones((2, 2))})
    for name in ("theirs.yaml", "kept.safetensors", "theirs.caffemodel", "theirs.h5"):
        refuses(f"convert run {name}")
    lmdb.write(Path("their_lmdb"), [(b"00000000_cat.jpg", b"x")])
    refuses("data pack images their_lmdb")
    refuses("data pack train.npz images --format lmdb")
    np.save("features.npy", np.ones((50, 64), np.float32))
    refuses("data mean images features.npy")
    refuses(f"data mean images {write('table.csv', '1,2' + os.linesep + '3,4' + os.linesep)}")
    refuses(f"data show small.yaml --out {save_image('photo.jpg', np.ones((8, 8)))}")


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: f"{text}# tuned by hand\n",
        lambda text: text.replace("name: dense1, ", ""),
        lambda text: text.replace("a.safetensors", "pretrained.safetensors"),
    ],
)
def test_a_converted_job_that_was_edited_stays(edit, cli, refuses):
    cli("convert run a.yaml --no-verify")
    write("a.yaml", edit(Path("a.yaml").read_text()))
    refuses("convert run a.yaml")


@pytest.mark.parametrize("dialect", ["caffe", "darknet", "mxnet", "singa"])
def test_a_job_from_any_dialect_is_known_again(dialect, said):
    for file in sorted(CASES.glob(f"{dialect}/*/case.json"))[::4]:
        case = json.loads(file.read_text())
        job = dialects.read_job(file.parent / (case.get("job") or case["model"]))
        writer.write(path := Path("a.yaml"), job.but(weights=()))
        assert reason_to_keep(Destination(path, output_kinds.JOB)) is None, file


def test_a_runs_files_stay(refuses):
    shutil.copytree(CASES.parent / "stored" / "run-1", "old")
    Path("link.safetensors").symlink_to("old/weights.safetensors")
    for name in ("old/weights.yaml", "old/job.yaml", "old/best.safetensors", "link.safetensors"):
        assert "belongs to the run" in refuses(f"convert run {name}")
    refuses("data show small.yaml --out run/samples.png")


@pytest.mark.parametrize(
    "line",
    [
        "convert small.yaml new/../small.yaml",
        "convert small.yaml link.yaml",
        "convert small.yaml twin.yaml",
        "convert small.yaml run/weights.yaml --weights run/weights.safetensors",
        "data pack images images/top/0.png",
        "data mean list.txt images/top/0.png",
        "data show small.yaml --set data.train.source=images --out images/top/0.png",
        "report run --out run/metrics.jsonl",
        "train small.yaml --out run --fine-tune --weights run",
        "train small.yaml --out run --fine-tune --weights run/best.safetensors",
    ],
)
def test_an_input_stays_even_with_overwrite(line, refuses):
    Path("link.yaml").symlink_to("small.yaml")
    os.link("small.yaml", "twin.yaml")
    write("list.txt", "images/top/0.png 0\n")
    assert "reads it" in refuses(f"{line} --overwrite")


def test_a_destination_that_cannot_be_written_is_refused_first(refuses):
    Path("a.safetensors").mkdir()
    assert "a folder" in refuses("convert run a.yaml --overwrite", "unwritable-file")
    assert "not a folder" in refuses("convert run small.yaml/a.onnx", "unwritable-file")
    assert "two of" in refuses("data pack images a.idx --format recordio")


def test_a_folder_with_a_job_is_no_run_to_resume(refuses):
    write("mine/job.yaml", small_job_file().read_text())
    refuses("train mine --resume", "run-exists")


def writing_job(path, format_="csv", **data):
    job = small_job(steps=1, check=False)
    job["data"] |= data
    job["layers"] = [{"dense": 3}, "cross_entropy"]
    job["layers"].append({"write": {"path": path, "format": format_, "from": "dense1"}})
    return write("job.yaml", json.dumps(job))


@pytest.mark.parametrize("format_", ["csv", "kvfile", "hdf5"])
@pytest.mark.parametrize("command", ["train", "test --weights run"])
def test_a_write_layer_replaces_only_its_like(command, format_, cli, refuses):
    line = f"{command} {writing_job('out', format_)} --engine reference"
    if format_ == "hdf5":
        hdf5.write(Path("out"), {"data": np.ones((2, 3)), "label": np.ones(2)})
    else:
        write("out", "1,0.5,0.25\n")
    refuses(line)
    cli(f"{line} --overwrite")
    cli(line)


@pytest.mark.parametrize("how", ["", "--set layers.write1.path=./images/top/0.png"])
def test_a_write_layer_never_replaces_a_listed_image(how, refuses):
    write("list.txt", "images/top/0.png 0\n")
    job = writing_job("images/top/0.png", train="list.txt")
    assert "reads" in refuses(f"train {job} --overwrite {how}", "unsafe-path")


def test_a_net_is_saved_by_the_same_rule():
    net = netwright.load("run")
    for name in ("small.yaml", "run/weights.safetensors"):
        assert refused(net.save, name)[0].code == "file-exists"
    net.save("small.yaml", overwrite=True)
    changed = netwright.load("small.yaml")
    changed.set_weights({"dense1.bias": np.ones(3)})
    assert "reads it" in refused(changed.save, "small.yaml", outputs=["dense1"])[0].message
    changed.save("small.yaml")
    assert netwright.load("small.yaml").weights()["dense1.bias"].tolist() == [1, 1, 1]


def test_predict_replaces_only_its_own_drawings(cli, refuses):
    case = next(CASES.glob("darknet/*/detections.json")).parent
    netwright.load(case / "net.cfg").save("a.weights")
    line = f"predict {case / 'net.cfg'} images --weights a.weights --out images/drawn"
    line += " --engine reference"
    save_image("images/drawn/0.boxes.jpg", np.ones((8, 8)))
    refuses(line)
    first = cli(f"{line} --overwrite --json").json["drawn"]
    assert cli(f"{line} --json").json["drawn"] == first
