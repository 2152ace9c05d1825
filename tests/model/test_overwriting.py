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
from netwright.io import hdf5
from netwright.model import output_kinds, saving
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
        lambda text: text.replace("units: 3", "units: 4"),
        lambda text: text.replace("layers:\n", "layers:\n  - dropout: {name: mine}\n"),
    ],
)
def test_a_converted_job_that_was_edited_stays(edit, cli, refuses):
    cli("convert run a.yaml --no-verify")
    write("a.yaml", edit(Path("a.yaml").read_text()))
    refuses("convert run a.yaml")


def test_a_job_that_names_other_weights_stays_and_so_do_its_former_ones(cli):
    cli("convert run a.yaml --no-verify")
    write("a.yaml", Path("a.yaml").read_text().replace("a.safetensors", "pretrained.safetensors"))
    found = refused(netwright.load("run").save, "a.yaml")
    assert [(each.code, each.file) for each in found] == [
        ("file-exists", "a.yaml"),
        ("file-exists", "a.safetensors"),
    ]


def test_a_copy_of_a_converted_job_stays(cli, refuses):
    cli("convert run a.yaml --no-verify")
    shutil.copy("a.yaml", "kept.yaml")
    refuses("convert run kept.yaml")


def other_net(*layers):
    return netwright.load(small_job() | {"layers": [*layers, "cross_entropy"]}, engine="reference")


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_weights_of_another_net_stay(name, refuses):
    for layers in ([{"dense": 4}], [{"dense": 3}, {"dense": 3}]):
        other_net(*layers).save(name, overwrite=True)
        assert "for this net" in refuses(f"convert run {name}")


@pytest.mark.parametrize("name", WEIGHTS[:3] + WEIGHTS[-1:])
def test_weights_under_other_names_stay(name, refuses):
    other_net({"dense": {"units": 3, "name": "theirs"}}).save(name)
    refuses(f"convert run {name}")


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_weights_of_a_cut_net_replace_their_like_but_not_the_whole(name, cli, refuses):
    net = other_net({"dense": 5}, {"dense": 3})
    net.save("whole.yaml")
    line = f"convert whole.yaml {name} --outputs dense1 --no-verify"
    for _ in range(2):
        net.save(name, outputs=["dense1"])
        cli(line)
    net.save(name, overwrite=True)
    refuses(line)
    assert refused(net.save, name, outputs=["dense1"])[0].code == "file-exists"


def test_the_first_layers_of_a_darknet_net_are_known_by_their_size():
    net = netwright.load(next(CASES.glob("darknet/*/detections.json")).with_name("net.cfg"))
    net.save("a.conv.1")
    net.save("a.conv.1")
    net.save("a.weights")
    Path("a.weights").replace("a.conv.1")
    assert refused(net.save, "a.conv.1")[0].code == "file-exists"


def test_a_side_file_is_an_earlier_output_only_with_its_main_file(cli, refuses):
    netwright.load("run").save("best.safetensors")
    assert "together with best.yaml" in refuses("convert run best.yaml")
    cli("convert small.yaml best.yaml --no-verify")  # a job alone, which names no weights
    refuses("convert run best.yaml")
    cli("data mean train.npz a.mean.npy")
    refuses(f"convert run a.yaml --mean {shutil.copy('a.mean.npy', 'mean.npy')}")
    cli("data pack images b.rec")
    Path("b.rec").unlink()
    refuses("data pack images b.rec")


def test_a_converted_job_gives_way_to_another_net_with_its_weights(cli):
    other_net({"dense": 4}).save("a.yaml")
    cli("convert run a.yaml --no-verify")
    assert netwright.load("a.yaml").weights()["dense1.bias"].shape == (3,)


@pytest.mark.parametrize("suffix", ["npy", "csv", "binaryproto", "bin"])
def test_a_mean_of_another_shape_stays(suffix, cli, refuses):
    cli(f"data mean images a.{suffix} --size 5")
    assert "a mean of" in refuses(f"data mean images a.{suffix} --size 6")


def test_a_row_of_results_is_no_mean_even_of_their_count(refuses):
    refuses(f"data mean images {write('a.csv', '0.91,0.93,0.95' + os.linesep)} --size 3x1x1")


@pytest.mark.parametrize("dialect", ["caffe", "darknet", "mxnet", "singa"])
def test_a_job_from_any_dialect_is_known_again(dialect, said):
    for file in sorted(CASES.glob(f"{dialect}/*/case.json"))[::4]:
        case = json.loads(file.read_text())
        job = dialects.read_job(file.parent / (case.get("job") or case["model"]))
        saving.write_sealed_job(path := Path("a.yaml"), job.with_changes(weights=()))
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


@pytest.mark.parametrize("format_", ["csv", "kvfile", "hdf5"])
def test_a_write_layer_leaves_samples_of_another_shape(format_, cli, refuses):
    line = f"test {writing_job('out', format_)} --weights run --engine reference"
    cli(f"{line} --set layers.write1.from=data")
    assert "of this shape" in refuses(line)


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
