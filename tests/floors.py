"""Print pip constraints that pin each dependency to the floor that pyproject.toml declares.

An argument such as `torch==2.13.0` takes the place of that package's floor.
"""

import re
import sys
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def name_of(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower()


def constraints(project, overrides=()):
    """Return the pins. Every dependency needs a floor, except those of the `dev` extra."""
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    pins = {}
    for requirement in (line for group in (project["dependencies"], *extras) for line in group):
        if not (floor := re.search(r">=\s*([\w.]+)", requirement)):
            sys.exit(f"{PYPROJECT}: {requirement} has no floor")
        pins[name_of(requirement)] = f"{name_of(requirement)}=={floor[1]}"
    return list((pins | {name_of(each): each for each in overrides}).values())


if __name__ == "__main__":
    declared = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]
    print(*constraints(declared, sys.argv[1:]), sep="\n")
