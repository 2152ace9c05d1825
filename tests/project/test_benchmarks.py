"""The benchmark compares like with like, and judges and reports what it has measured."""

import importlib
import math
import os
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, error, noise

import netwright

FOLDER = ROOT / "benchmarks"
with mock.patch.object(sys, "path", [str(FOLDER), *sys.path]):
    chart, harness, inference, rows, table, twins = map(
        importlib.import_module, ["chart", "harness", "inference", "rows", "table", "twins"]
    )
OURS = harness.OURS
FIXED_SIZE = {"lenet", "cifar10", "alexnet"}
posix_only = pytest.mark.skipif(os.name != "posix", reason="the harness passes file descriptors")


def test_every_net_has_a_twin():
    assert {file.stem for file in FOLDER.glob("nets/*.yaml")} == set(twins.TWINS)


@pytest.mark.parametrize("name", twins.TWINS)
def test_a_benchmark_net_is_its_twin(name):
    net = netwright.load(FOLDER / "nets" / f"{name}.yaml", engine="reference", device="cpu")
    torch.manual_seed(0)
    twin = twins.TWINS[name]().requires_grad_(False)
    x = 50 * noise(2, *(net.shapes["data"][1:] if name in FIXED_SIZE else (3, 64, 64)))
    norms = [module for module in twin.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(0, 0.5)
    twin(torch.from_numpy(x))  # with real statistics, the input still matters at the last layer
    for norm in norms:
        norm.running_var += 0.02  # a constant channel would magnify rounding errors

    theirs = [tensor for key, tensor in twin.state_dict().items() if "num_batches" not in key]
    net.set_weights(dict(zip(net.weights(), map(np.asarray, theirs), strict=True)))
    got = sum(net.predict({"data": x}).values())
    assert error(got, twin.eval()(torch.from_numpy(x))) < 1e-4


def test_a_ratio_is_the_median_of_the_ratios_within_rounds():
    timings = harness.Timings({OURS: [1, 10, 4], "rival": [2, 20, 1]})
    assert timings.ratio("rival", OURS) == 2


def test_a_row_has_the_fastest_rival_and_notes_the_others():
    timings = harness.Timings({OURS: [2], "slow": [8], "fast": [3]}, {"broken": "no file"})
    row = rows.speedup("net", timings, ["slow", "broken", "fast"])
    assert (row.baseline, row.ratio) == ("fast", 1.5)
    assert row.notes == ["slow 8.00 ms", "broken FAILED (no file)"]


def test_a_failure_misses_its_target_and_that_of_the_mean():
    timings = harness.Timings({"rival": [1]}, {OURS: "no file"})
    row = rows.speedup("net", timings, ["rival"], rows.Target(1))
    mean = rows.geometric_mean("nets", "rival", [row, row._replace(ratio=9)], rows.Target(1))
    assert math.isnan(mean.ratio)
    assert all("MISSED" in table.line(each, targets=True) for each in (row, mean))


@pytest.mark.parametrize(
    ("ratio", "target", "is_cost", "verdict"),
    [
        (1.2, (1.25, 2.5), False, "MISSED"),
        (1.3, (1.25, 2.5), False, "met"),
        (2.6, (1.25, 2.5), False, "aim met"),
        (0.8, (0.75, 0.5), True, "MISSED"),
        (0.7, (0.75, 0.5), True, "met"),
    ],
)
def test_verdicts(ratio, target, is_cost, verdict):
    row = rows.Row("net", "rival", ratio, target=rows.Target(*target), is_cost=is_cost)
    assert table.line(row, targets=True).split("|")[-3].strip() == verdict


def test_what_is_published_does_not_depend_on_the_targets():
    row = rows.Row("net", "rival", 1.5, 3, 2)
    for publish in table.published, chart.chart:
        assert "1.50" in publish([row])
        assert publish([row._replace(target=rows.Target(7, 9))]) == publish([row])


def test_a_rival_has_to_give_our_outputs():
    ours = noise(1, 4, 3)
    assert inference.mismatch([ours[0]], [ours]) is None
    for wrong in ours.astype(np.float16), ours.transpose(0, 2, 1), ours * np.nan:
        assert inference.mismatch([wrong], [ours])
    assert inference.mismatch([], [ours])


@posix_only
def test_a_contender_that_fails_or_differs_is_reported_and_not_timed():
    def contender(function, *arguments):
        return harness.Contender(partial(partial, function, *arguments))

    contenders = {
        OURS: contender(abs, 1),
        "same": contender(abs, -1),
        "different": contender(abs, 2),
        "raises": contender(math.sqrt, -1),
        "crashes": contender(os._exit, 3),
    }
    timings = harness.time_interleaved(contenders, 2, lambda a, b: None if a == b else "differs")
    assert {name: len(x) for name, x in timings.milliseconds.items()} == {OURS: 2, "same": 2}
    assert timings.failures["different"] == "differs"
    assert timings.failures["raises"].startswith("ValueError")
    assert timings.failures["crashes"] == "its process ended with status 3"


@posix_only
def test_only_a_rival_gets_the_allocator_settings(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_MAX_", "5")
    read = partial(os.getenv, "MALLOC_MMAP_MAX_")
    assert harness.in_subprocess(read) is None
    assert harness.in_subprocess(read, harness.KEEP_FREED_MEMORY) == "0"


@posix_only
def test_another_checkout_runs_its_own_source(tmp_path):
    (tmp_path / "netwright").mkdir()
    (tmp_path / "netwright" / "__init__.py").write_text("age = 'old'")
    before = harness.our_contenders(None, SimpleNamespace(against=tmp_path))[harness.BEFORE]
    read = partial(eval, "__import__('netwright').age")
    assert harness.in_subprocess(read, before.environment) == "old"
