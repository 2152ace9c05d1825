"""Faults in a kernel: `check` finds where the tuned engine leaves the reference."""

import pytest
import torch
import torch.nn.functional as F
from checked_jobs import alarms, filled, job_of

from netwright.diagnose import probing
from netwright.diagnose.checks import fast_paths
from netwright.diagnose.checks.trace import Trace
from netwright.engine.cpu import xnor
from netwright.engine.cpu.region import Region
from netwright.engine.engine import Engine
from netwright.kernels.expressions import PRIMITIVES, Primitive
from netwright.model.opening import open_model
from netwright.model.weights import InitialWeights
from netwright.spec.layers.linear import Conv

FLOAT_AND_BINARY = [
    *({"conv": 64}, "batch_norm", "relu", "max_pool"),
    *("batch_norm", {"binary_conv": 64}, "batch_norm"),
]


def test_a_kernel_that_is_wrong_only_with_padding(monkeypatch, any_size):
    product = xnor.product
    monkeypatch.setattr(xnor, "pays", lambda *_: True)
    monkeypatch.setattr(xnor, "product", lambda *terms: product(*terms[:-1], -1))
    binary = [{"binary_conv": {"name": f"pad{pad}", "filters": 64, "pad": pad}} for pad in (0, 1)]
    job = job_of({"conv": 64}, binary[0], "batch_norm", binary[1], "batch_norm")
    (found,) = alarms(job)
    assert (found.code, found.layer) == ("fast-path-differs", "pad1")
    assert "look at the padding" in found.message and "engine='reference'" in found.fix
    assert alarms(job, engine="reference") == []


def test_a_kernel_that_is_wrong_only_in_its_gradient(monkeypatch, any_size):
    wrong = Primitive(PRIMITIVES["tanh"].function, lambda g, y, x: [g * (1.01 - y * y)])
    monkeypatch.setitem(PRIMITIVES, "tanh", wrong)
    (found,) = alarms(job_of({"conv": 8}, "lrn", "tanh"))
    assert (found.code, found.layer) == ("fast-path-differs", "tanh1")
    assert "gradient of its input" in found.message


@pytest.mark.parametrize("fault", [0, 0.01])
def test_ties_that_rounding_flips_are_no_fault_and_hide_none(fault, monkeypatch, any_size):
    """Whole numbers tie all over, and a kernel's rounding breaks each tie at random."""

    def run(region, stage, inputs, context, right=Region.__call__):
        if not isinstance(region.nodes[0].layer, Conv):
            return right(region, stage, inputs, context)
        y = F.conv2d(*inputs, **stage.stored(region.nodes[0]), padding=1)
        return [(y + fault * (y - y.detach()) + 1e-5 * torch.randn(y.shape)).relu()]

    monkeypatch.setattr(Region, "__call__", run)
    layers = [filled("conv", 4, weight=1), "relu", "max_pool", {"dense": 3}, "cross_entropy"]
    model = open_model({"inputs": {"data": [8, 2, 8, 8], "label": [8]}, "layers": layers}, "train")
    graph = model.graph("train")
    engine = Engine(model.parameters, InitialWeights(model).arrays(), "tuned", torch.device("cpu"))
    fed = {value: x.round() for value, x in probing.synthetic_samples(graph, 8).items()}
    gaps = fast_paths.gaps(Trace(graph, engine.tensors, fed, real=False), engine)
    widest = max(gap.distance for _, gap in gaps)
    assert widest > 2 * fast_paths.TOLERANCE if fault else widest < fast_paths.TOLERANCE / 100


@pytest.mark.gpu
def test_the_gpu_agrees_with_the_cpu():
    assert alarms(job_of(*FLOAT_AND_BINARY), device="cuda") == []


def test_the_net_of_the_gpus_test_raises_no_alarm_of_its_own():
    assert alarms(job_of(*FLOAT_AND_BINARY), device="cpu") == []
