"""Which run is resumed, when resuming is refused, and what becomes of `write` layers' files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import image_folder, metrics, refused, same_arrays, small_job, write

from netwright import Trainer
from netwright.formats.native import tensors
from netwright.io import hdf5

FAST = "--engine reference --json"


def job_with(*layers, **solver):
    job = small_job(**{"steps": 6, "check": False} | solver)
    del job["name"], job["data"]["augment"]
    return job | {"layers": [{"dense": 3}, "cross_entropy", *layers]}


@pytest.fixture
def train(cli):
    """Trains, and gives the run folder; or the code of the refusal, if `status` is 2."""

    def call(line, status=0):
        ran = cli(f"train {line} {FAST}", status=status)
        return ran.codes[-1] if status else ran.json["run"]

    return call


@pytest.mark.parametrize("other", ["net-50.yaml", "other/net.yaml"])
def test_resume_passes_over_the_runs_of_other_jobs(other, train):
    for file in ("net.yaml", other):
        write(file, json.dumps(job_with()))
    own, theirs = train("net.yaml --steps 2"), train(f"{other} --steps 3")
    assert train("./net.yaml --resume") == own
    assert train(f"net.yaml --resume --out {theirs}", status=2) == "resume-mismatch"
    assert train(f"{own} --resume --out {theirs}", status=2) == "resume-mismatch"
    assert [metrics(run)[-1]["step"] for run in (own, theirs)] == [6, 3]


def test_a_run_that_names_no_job_file_is_known_by_its_name(train):
    for file in ("net.yaml", "net-50.yaml"):
        Path(train(f"{write(file, json.dumps(job_with()))} --steps 2"), "origin.json").unlink()
    assert train("net.yaml --resume") == "runs/net"
    assert refused(Trainer, job_with(), resume="runs/net")[0].code == "resume-mismatch"


def test_an_edited_job_resumes_in_a_copy_of_the_project(train, monkeypatch):
    Path("first").mkdir()
    monkeypatch.chdir("first")
    train(write("net.yaml", json.dumps(job_with())))
    shutil.copytree(".", "../second")
    monkeypatch.chdir("../second")
    write("net.yaml", json.dumps(job_with(steps=8, lr=0.01)))
    assert train("net.yaml --resume") == train("runs/net/job.yaml --resume") == "runs/net"
    assert metrics("runs/net")[-1]["step"] == 8


def project(folder, **solver):
    """Write a job file into a folder, with its data beside it."""
    job = job_with(**solver)
    job["data"] |= {"train": "train.npz", "test": "test.npz"}
    write(f"{folder}/net.yaml", json.dumps(job))
    for name in ("train.npz", "test.npz"):
        shutil.move(name, folder)
    return f"{folder}/net.yaml"


@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_a_job_that_has_moved_away_from_its_runs_resumes(has_fingerprint, train):
    run = train(f"{project('e1')} --steps 2 --set solver.lr=0.02")
    if not has_fingerprint:
        origin = Path(run, "origin.json")
        origin.write_text(json.dumps({"job": json.loads(origin.read_text())["job"]}))
    Path("e1").rename("moved")
    assert train("moved/net.yaml --resume --set solver.steps=7") == run
    assert metrics(run)[-1]["step"] == 7


@pytest.mark.parametrize("part", ["training data", "solver"])
def test_another_job_does_not_take_over_the_run_of_one_that_has_moved(part, train):
    run = train(f"{project('e1')} --steps 2")
    Path("e1").rename("e1_old")
    other = project("e2", **({"lr": 0.01} if part == "solver" else {}))
    if part == "training data":
        arrays = dict(np.load("e2/train.npz"))
        np.savez("e2/train.npz", **arrays | {"data": 255 - arrays["data"]})
    (found,) = refused(Trainer, other, resume=run)
    assert (found.code, found.message.endswith(part)) == ("resume-mismatch", True)
    assert train(f"{other} --resume") != run
    assert metrics(run)[-1]["step"] == 2
    assert train("e1_old/net.yaml --resume") == run


@pytest.fixture
def stopped_on_folders(train):
    job = job_with()
    del job["classes"]
    job["data"] |= dict.fromkeys(["train", "test"], str(image_folder(count=9)))
    return train(f"{write('net.yaml', json.dumps(job))} --steps 2")


def test_a_renamed_class_is_refused_until_the_names_are_stated(stopped_on_folders, train):
    Path("images/bottom").rename("images/under")
    assert train("net.yaml --resume", status=2) == "resume-mismatch"
    checkpoint = next(Path(stopped_on_folders).glob("checkpoints/*"))
    (found,) = refused(Trainer, "net.yaml", resume=checkpoint)
    assert "0 was 'bottom' and is now 'middle'" in found.message
    assert train("net.yaml --resume --set classes=[middle,under,top]", 2) == "resume-mismatch"
    train("net.yaml --resume --set classes=[under,middle,top] --steps 4")
    assert train("net.yaml --resume") == stopped_on_folders


def test_a_class_that_is_gone_is_refused(stopped_on_folders, train):
    shutil.rmtree("images/middle")
    assert train("net.yaml --resume", status=2) == "resume-mismatch"


@pytest.mark.parametrize("also_gone", [[], ["weights.safetensors"]])
def test_a_run_never_starts_anew_over_trained_weights(also_gone, train):
    train(f"{write('net.yaml', json.dumps(job_with()))} --out run")
    shutil.rmtree("run/checkpoints")
    for name in also_gone:
        Path("run", name).unlink()
    before = {file: file.read_bytes() for file in Path("run").iterdir()}
    assert train("run --resume", status=2) == "no-checkpoint"
    assert refused(Trainer, "net.yaml", resume=True, out="run")[0].code == "no-checkpoint"
    assert {file: file.read_bytes() for file in Path("run").iterdir()} == before


def test_an_older_checkpoint_does_not_set_the_weights_back(train):
    train(f"{write('net.yaml', json.dumps(job_with(checkpoint=2)))} --out run")
    Path("run/checkpoints/step-00000006.safetensors").unlink()
    assert train("run --resume --steps 5", status=2) == "no-checkpoint"
    train("run --resume")


def writing_job(path, format_="csv"):
    layer = {"write": {"path": path, "format": format_, "from": ["dense1", "label"]}}
    return job_with(layer, checkpoint=2, test=2)


def run(job, out, **options):
    Trainer(job, out=out, engine="reference", **options).run()


@pytest.mark.parametrize("format_", ["csv", "kvfile", "hdf5"])
def test_a_write_layer_ends_with_the_rows_of_an_unbroken_run(format_):
    run(writing_job("whole.out", format_), "whole")
    run(job := writing_job("parts.out", format_), "parts", settings={"solver.steps": 5})
    Path("parts/checkpoints/step-00000005.safetensors").unlink()  # as after a kill
    if format_ != "hdf5":
        with Path("parts.out").open("ab") as file:
            file.write(b"1,0.")
    run(job, "parts", resume=True, settings={"solver.steps": 6})
    if format_ == "hdf5":
        assert same_arrays(hdf5.read(Path("parts.out")), hdf5.read(Path("whole.out")))
    else:
        assert Path("parts.out").read_bytes() == Path("whole.out").read_bytes()


def test_a_checkpoint_without_counts_keeps_all_rows():
    run(job := writing_job("a.csv"), "run")
    path, before = Path("run/checkpoints/step-00000006.safetensors"), Path("a.csv").read_text()
    facts = {key: x for key, x in tensors.read_facts(path).items() if key != "written"}
    tensors.write(path, safetensors.numpy.load_file(path), facts)
    run(job, "run", resume=True, settings={"solver.steps": 7})
    assert Path("a.csv").read_text().startswith(before)
    assert Path("a.csv").read_text().count("\n") == before.count("\n") + 21 + 8


def test_rows_that_have_gone_are_warned_of(said):
    run(job := writing_job("a.csv"), "run")
    Path("a.csv").unlink()
    run(job, "run", resume=True, settings={"solver.steps": 7})
    assert [found.code for found in said] == ["output-changed"]
