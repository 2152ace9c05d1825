"""The rules of docs/architecture.md."""

import ast
import subprocess
import sys

import pytest
from helpers import CASES, ROOT

import netwright

BELOW_RUN = {"spec", "formats", "data", "tasks", "kernels", "engine", "diagnose", "report"}
MAY_IMPORT = {
    "spec": set(),
    "formats": {"spec"},
    "data": {"spec", "formats"},
    "tasks": {"spec"},
    "kernels": set(),
    "engine": {"spec", "kernels"},
    "diagnose": {"spec", "formats", "data", "tasks", "kernels", "engine"},
    "report": {"spec", "formats"},
    "run": BELOW_RUN,
    "cli": {*BELOW_RUN, "run"},
}
SOURCE = ROOT / "src" / "netwright"


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize(
    "package", sorted(file.parent.name for file in SOURCE.glob("*/__init__.py"))
)
def test_a_package_imports_only_those_below_it(package):
    names = [name for file in (SOURCE / package).rglob("*.py") for name in imports(file)]
    ours = {name.split(".")[1] for name in names if name.startswith("netwright.")}
    assert ours - {package} <= MAY_IMPORT[package]
    assert not {"pickle", "torch.load"}.intersection(names)


CASE = CASES / "singa" / "fashion_lenet"


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["show", f"{CASE}/job.conf"],
        [
            "convert",
            f"{CASE}/job.conf",
            "a.yaml",
            "--weights",
            f"{CASE}/weights.ckpt",
            "--no-verify",
        ],
    ],
    ids=lambda arguments: arguments[0],
)
def test_pytorch_is_not_loaded(arguments):
    program = (
        "import sys; from netwright.cli.main import run;"
        "assert run(sys.argv[1:]) == 0; assert not {'torch', 'numba'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", program, *arguments]).returncode == 0


def test_every_public_name_exists():
    assert all(callable(getattr(netwright, name)) for name in netwright.__all__)
