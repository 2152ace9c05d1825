"""Every engine and the export give the reference's answer on random nets. See agreement.py."""

from collections import Counter

import pytest
from agreement import check_seeds
from random_nets import BODY_KINDS, random_job

SEEDS = range(len(BODY_KINDS))


@pytest.mark.parametrize(
    "seeds", [SEEDS, pytest.param(range(1000, 2000), marks=pytest.mark.slow)], ids=str
)
def test_all_engines_agree(seeds):
    counts = Counter()
    if failures := list(check_seeds(seeds, counts)):
        pytest.fail("\n".join(failures), pytrace=False)
    for compared in (
        "auto, declared size",
        "onnxruntime, declared size",
        "export",
        "training step",
    ):
        assert counts[compared] > 0.8 * len(seeds)
    assert counts["of those, sensitive to rounding"] < 0.2 * len(seeds)


def test_the_short_run_has_every_kind():
    drawn = {kind for seed in SEEDS for layer in random_job(seed)[0]["layers"] for kind in layer}
    assert set(BODY_KINDS) - drawn == set()
