import gc
import json
import os
from dataclasses import dataclass

import pytest
import torch

from netwright.cli.main import run
from netwright.engine.plan import regions
from netwright.findings import redirect_findings

UNDER_XDIST = "PYTEST_XDIST_WORKER" in os.environ
if UNDER_XDIST:  # threads that wait for a busy core slow all workers down
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish():
    """Spare the collector from walking through PyTorch and the tests again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def said():
    """Collect the notes and warnings that are emitted during the test."""
    findings = []
    with redirect_findings(findings.append):
        yield findings


@pytest.fixture
def any_size(monkeypatch):
    """Make the kernels take inputs that are too small to be worth them."""
    monkeypatch.setattr(regions, "MIN_WORK", 0)


@dataclass
class Ran:
    """The exit status and the output of a command."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def codes(self):
        return [finding["code"] for finding in self.json["findings"]]


@pytest.fixture
def cli(capsys):
    """Run a command line, split at spaces, and assert its exit status unless that is None."""

    def call(line, *more, status=0):
        ran = Ran(run([*line.split(), *map(str, more)]), *capsys.readouterr())
        assert status in (None, ran.status), ran.err
        assert "Traceback" not in ran.err
        return ran

    return call
