"""The constraints under which `make floors` runs the tests."""

import tomllib

import floors
import pytest
from packaging.requirements import Requirement


def test_each_dependency_is_pinned_within_its_declared_range():
    project = tomllib.loads(floors.PYPROJECT.read_text("utf-8"))["project"]
    pins = dict(pin.split("==") for pin in floors.constraints(project))
    for requirement in map(Requirement, project["dependencies"]):
        assert f">={pins[requirement.name]}" in map(str, requirement.specifier)


def test_an_override_takes_the_place_of_a_floor():
    extras = {"plots": ["Charts>=2.6"], "dev": ["pytest"]}
    project = {"dependencies": ["a<3,>=2.1", "torch>=2.11"], "optional-dependencies": extras}
    assert floors.constraints(project, ["torch==2.13"]) == ["a==2.1", "torch==2.13", "charts==2.6"]


def test_a_dependency_without_a_floor_is_refused():
    with pytest.raises(SystemExit, match="a<3 has no floor"):
        floors.constraints({"dependencies": ["a<3"], "optional-dependencies": {}})
