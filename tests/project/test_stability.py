"""The promises of docs/stability.md. Never rewrite tests/stored: it stands for what users keep."""

import inspect
import json
import re
import shutil
from pathlib import Path

import interface
import numpy as np
import pytest
import safetensors.numpy
from helpers import ROOT, error, metrics, same_arrays

import netwright
from netwright import Trainer

STORED = ROOT / "tests" / "stored"
RUNS, MODELS = sorted(STORED.glob("run-*")), sorted(STORED.glob("model-*"))


def each(folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


@pytest.mark.pinned
def test_the_interface_only_grows():
    assert interface.breaks(json.loads(interface.PINNED.read_text()), interface.current()) == []


@pytest.mark.parametrize(
    ("later", "count"),
    [
        (lambda model, top=5, more=None, *, last=1: None, 0),
        (lambda model=None, top=5: None, 0),
        (lambda model: None, 3),
        (lambda model, top=3: None, 1),
        (lambda model, more=None, top=5: None, 1),
        (lambda model, *, top=5: None, 1),
        (lambda model, top=5, *, more: None, 1),
    ],
)
def test_what_counts_as_a_break(later, count):
    old, new = (
        {"f": [fact for _, fact in interface.arguments("f", function)]}
        for function in (lambda model, top=5: None, later)
    )
    assert len(interface.breaks(old, new)) == count


def test_the_page_gives_every_signature():
    page = re.sub(r"\s", "", (ROOT / "docs" / "stability.md").read_text()).replace('"', "'")
    members = [*inspect.getmembers(netwright.Net), *inspect.getmembers(Trainer)]
    members += [(name, getattr(netwright, name)) for name in netwright.__all__]
    for name, member in members:
        if not name.startswith("_") and (inspect.isfunction(member) or member is Trainer):
            own = inspect.signature(member).parameters.values()
            bare = [p.replace(annotation=p.empty) for p in own if p.name != "self"]
            assert f"{name}{inspect.Signature(bare)}".replace(" ", "") in page


def read(path):
    """A native file's tensors and facts, without netwright."""
    with safetensors.safe_open(path, "numpy") as file:
        facts = json.loads(file.metadata()["netwright"])
    return safetensors.numpy.load_file(path), facts


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], item) for key, item in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@each(RUNS)
def test_a_stored_run_opens_whole(folder, said):
    trainer, last = Trainer(folder), max(folder.glob("checkpoints/*"))
    assert trainer.test()["loss"] == pytest.approx(metrics(folder)[-1]["loss"], rel=1e-4)
    trainer.save("again")
    (arrays, facts), (new_arrays, new_facts) = (
        read(last),
        read(Path("again/checkpoints", last.name)),
    )
    assert same_arrays({name: new_arrays[name] for name in arrays}, arrays)
    assert holds(new_facts, facts)
    for file in folder.glob("*.safetensors"):
        assert same_arrays(netwright.load(folder / "job.yaml", file).weights(), read(file)[0])
    assert not said


@each(RUNS)
def test_a_stored_run_goes_on_and_keeps_its_logs(folder, cli):
    shutil.copytree(folder, "run")
    assert cli("report run --json").codes == []
    result = cli("train run --resume --json").json
    assert result["steps"] == 20
    assert result["accuracy"] > 0.95
    assert {found["code"] for found in result["findings"]} <= {"unsafe-in-half"}  # as it was before
    page = Path("run/report.html").read_text()
    for log in folder.glob("*.jsonl"):
        lines = log.read_text().splitlines()
        # The last step's are those of a closing test, which a run that goes on drops.
        past = [line for line in lines if json.loads(line)["step"] < metrics(folder)[-1]["step"]]
        assert Path("run", log.name).read_text().splitlines()[: len(past)] == past != []
        assert all(json.loads(line).get("code", "") in page for line in past)


@each(MODELS)
@pytest.mark.parametrize("engine", ["tuned", "reference"])
def test_a_stored_model_gives_its_answers(folder, engine, said):
    net, expected = (
        netwright.load(folder / "net.yaml", engine=engine),
        np.load(folder / "expected.npz"),
    )
    got = net.predict(dict(np.load(folder / "inputs.npz")), list(expected))
    assert all(error(got[name], expected[name]) < 1e-4 for name in expected)
    ((method, answers),) = json.loads((folder / "answers.json").read_text()).items()
    (found,) = getattr(net, method)(folder / "picture.png")
    for one, want in zip(found, answers, strict=True):
        assert (one["label"], one["name"]) == (want["label"], want["name"])
        assert one["score"] == pytest.approx(want["score"], abs=1e-4)
        assert one.get("box", []) == pytest.approx(want.get("box", []), abs=1e-3)
    assert not said


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("job.yaml", "show run/job.yaml"),
        ("job.yaml", "train run --resume"),
        ("best.safetensors", "test run --weights run/best.safetensors"),
        ("checkpoints/step-00000012.safetensors", "train run --resume"),
    ],
)
def test_a_later_format_is_refused_as_such(name, line, cli):
    """It is not taken for damage or a typo, and no older checkpoint is used in its place."""
    file = shutil.copytree(STORED / "run-1-fp16", Path("run")) / name
    if file.suffix == ".yaml":
        file.write_text(file.read_text().replace("netwright: 1", "netwright: 99\nnovelty: true"))
    else:
        safetensors.numpy.save_file(read(file)[0], file, {"netwright": '{"version": 99}'})
    (found,) = cli(f"{line} --json", status=2).json["findings"]
    assert (found["code"], Path(found["file"]).name) == ("newer-format", file.name)
    assert "format version" in found["message"]
    assert "upgrade" in found["fix"]
