"""A batch is cut into portions wherever that changes nothing, and nowhere else."""

import pytest
from helpers import error, noise

import netwright
from netwright.infer import chunks
from netwright.model.opening import open_model

SQUARE = {"x": [6, 6], "y": [6]}
APART = [
    [{"reshape": [-1, 2, 3]}, {"permute": [0, 2]}],
    [{"product": ["x", "x"]}, {"top_classes": 2}],
]
TOGETHER = [
    ["permute"],
    [{"softmax": {"axis": 0}}],
    [{"reduce": {"axes": 0}}],
    [{"scale": {"from": ["x", "y"], "bias": False}}],
    [{"add": {"from": ["x", "y"], "broadcast": True}}],
    [{"batch_norm": {"axis": 0}}],
    [{"dropout": {"acts_as": "train"}}],
    [{"arg_max": {"axis": 0, "top": 6}}],
]


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("layers", APART + TOGETHER, ids=str)
def test_a_batch_as_long_as_its_samples(layers, size, monkeypatch):
    monkeypatch.setattr(chunks, "VALUES_AT_ONCE", 6 * size)
    job = {"inputs": SQUARE, "layers": layers}
    graph = open_model(job, "test").graph("test")
    shapes = graph.check_shapes(graph.nodes, {value: value.shape for value in graph.sources})
    assert chunks.chunk_size(graph.nodes, shapes) == (size if layers in APART else None)

    fed = {name: noise(*shape) for name, shape in SQUARE.items()}
    got, want = (netwright.load(job, engine=each).predict(fed) for each in ("tuned", "reference"))
    assert error(*got.values(), *want.values()) < 1e-6
