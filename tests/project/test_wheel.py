"""The sdist and the wheel that is built from it: what they hold, and that the wheel runs."""

import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from helpers import ROOT
from packaging.requirements import Requirement


def built(builder, source, folder):
    (file,) = builder(str(source)).build(directory=str(folder), versions=["standard"])
    return Path(file)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Unpacked."""
    folder = tmp_path_factory.mktemp("sdist")
    with tarfile.open(built(SdistBuilder, ROOT, folder)) as archive:
        archive.extractall(folder, filter="data")
    return next(filter(Path.is_dir, folder.iterdir()))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    return built(WheelBuilder, sdist, tmp_path_factory.mktemp("wheel"))


def files_in(folder):
    files = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return {file.as_posix() for file in files if "__pycache__" not in file.parts}


def test_the_sdist_holds_the_project_and_nothing_else(sdist):
    folders = "benchmarks", "docs", "examples", "src", "tests"
    assert sorted(each.name for each in sdist.iterdir() if each.is_dir()) == list(folders)
    assert all(files_in(sdist / name) == files_in(ROOT / name) for name in folders)
    assert not list(sdist.rglob("__pycache__"))
    assert {"LICENSE", "Makefile", "README.md", "constraints.txt"} <= files_in(sdist)


def test_the_wheel_holds_the_package_and_its_licences(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    about = {name for name in names if ".dist-info/" in name}
    assert names - about == files_in(ROOT / "src")
    licences = {Path(name).name for name in about if "/licenses/" in name}
    assert licences == {"LICENSE", "FASHION-MNIST.md"}


def needs(requirements, extras=()):
    """The installed distributions that these requirements draw in."""
    for requirement in map(Requirement, requirements or ()):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield (found := importlib.metadata.distribution(requirement.name))
            yield from needs(found.requires, requirement.extras)


def environment_for(wheel, folder):
    """It has links to the packages that the wheel asks for, and so lacks the extras and tools."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (asked,) = importlib.metadata.distributions(path=[str(wheel)])
    for needed in {each.name: each for each in needs(asked.requires)}.values():
        for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(needed.locate_file(top))


def output_of(*command, **variables):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ran = subprocess.run(command, env=clean | variables, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="lays an environment out as POSIX does")
@pytest.mark.parametrize("can_cache", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.pinned
def test_the_wheel_installs_under_the_constraints_and_trains(wheel, can_cache, tmp_path):
    environment_for(wheel, tmp_path / "env")
    programs = tmp_path / "env" / "bin"
    pip = sys.executable, "-m", "pip", "--python", programs / "python"
    output_of(*pip, "install", "--no-index", "--no-compile", "-c", ROOT / "constraints.txt", wheel)
    output_of(*pip, "check")

    home = tmp_path / "home"
    if not can_cache:  # not even root can write within a file
        home.touch()
    demo = programs / "netwright", "demo", "--steps", "3", "--json"
    result = json.loads(output_of(*demo, NETWRIGHT_CACHE=str(home / "cache")))
    assert (result["steps"], result["findings"]) == (3, [])
    assert Path(result["report"]).stat().st_size > 10_000
    assert any(home.glob("cache/*.o")) == can_cache
