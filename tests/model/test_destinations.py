"""Nothing in a model file sends a write beyond the run, or the folder that it states for output."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import CASES, small_job, write

from netwright.formats.singa.workspace import Workspace
from netwright.io.paths import Finder


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """Gives the files around the working folder."""
    (work := tmp_path / "a" / "work").mkdir(parents=True)
    monkeypatch.chdir(work)
    return lambda: [x for x in tmp_path.rglob("*") if x.is_file() and work not in x.parents]


def writing_job(path, **fields):
    job = small_job(steps=1, check=False) | fields
    job["layers"].append({"write": {"name": "w", "path": str(path), "from": "dense1"}})
    return write("job.yaml", json.dumps(job))


def test_names_are_never_paths(cli, outside):
    name = "../../../x"
    job = small_job(steps=2, tensorboard=True, monitor={"every": 1})
    job |= {"name": name, "classes": [name, "..", "."]}
    job["layers"][0] = {"conv": {"filters": 4, "name": name}}
    run = Path(cli("train --json", write("job.yaml", json.dumps(job))).json["run"])
    cli(f"report {run} --tensorboard")
    for suffix in (".yaml", ".caffemodel"):
        cli(f"convert {run} copy{suffix} --no-verify")
    assert (run.parent, outside()) == (Path("runs"), [])


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("../x.csv", "outside"),
        ("{above}/x.csv", "outside"),
        ("link/x.csv", "outside"),
        ("mapped/x.csv", "outside"),
        (".git/config", "hidden"),
        ("job.yaml", "reads"),
        ("train.npz", "reads"),
    ],
)
def test_a_write_layer_stays_in_its_place(path, problem, cli, outside):
    Path("link").symlink_to("..")
    writing_job(path.format(above=Path.cwd().parent), path_map={"mapped": ".."})
    (found,) = cli("train job.yaml --map a=b --json", status=2).json["findings"]
    assert (found["code"], found["layer"], found["line"]) == ("unsafe-path", "w", 1)
    assert problem in found["message"]
    assert not outside()


def test_check_says_so_too(cli, outside):
    assert "unsafe-path" in cli("check --json", writing_job("../x.csv"), status=2).codes


@pytest.mark.parametrize("option", ["--map /theirs=..", "--set layers.w.path=../x.csv"])
def test_the_command_line_may_send_it_anywhere(option, cli, outside):
    cli(f"train {writing_job('/theirs/x.csv')} {option}")
    assert [file.name for file in outside()] == ["x.csv"]


@pytest.mark.parametrize(("stated", "found"), [("nets/own", "../nets/own"), ("other", "other")])
def test_a_workspace_is_not_sought_above_its_job(stated, found, outside):
    text = (CASES / "singa" / "output_layers" / "job.conf").read_text()
    job = write("../nets/own/job.conf", text.replace('workspace: "."', f'workspace: "{stated}"'))
    Path("../other").mkdir()
    assert Workspace.of(job, Finder({}, job.parent)).folder.resolve() == Path(found).resolve()


def test_a_nets_name_has_no_part_in_caffes_snapshots(cli, outside):
    shutil.copytree(CASES / "caffe" / "resume_sgd", ".", dirs_exist_ok=True)
    net = Path("net.prototxt").read_text().splitlines()
    write("net.prototxt", "\n".join(['name: "../../x"', *(x for x in net if x[:5] != "name:")]))
    cli("caffe train --solver solver.prototxt --steps 1")
    assert list(Path().rglob("*_iter_1.caffemodel"))
    assert not outside()
