"""The choices that are made for a GPU, as far as the CPU and the meta device can show them."""

import numpy as np
import pytest
import torch
from helpers import error, noise, refused, small_job
from subjects import Subject
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from netwright import Trainer
from netwright.distributed.process_group import ProcessGroup
from netwright.distributed.shard import Shard
from netwright.engine import devices
from netwright.engine.context import LayerContext, PassContext
from netwright.engine.engine import Engine
from netwright.engine.ops import normalization, pooling
from netwright.engine.plan import torch_plan
from netwright.model.footprint import Footprint
from netwright.model.opening import open_model
from netwright.spec.job import Cluster

CPU = torch.device("cpu")


class Watch(TorchDispatchMode):
    """Notes each operator with its arguments, its results and the precision that was in force."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        results = function(*arguments, **keywords or {})
        self.calls.append((str(function), arguments, results, precisions()))
        return results

    def named(self, *words):
        return [call for call in self.calls if any(word in call[0] for word in words)]


def precisions():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


@pytest.mark.parametrize("engine", ["tuned", "reference"])
@pytest.mark.parametrize(("precision", "wanted"), [("fp32", "ieee"), ("tf32", "tf32")])
def test_tf32_is_used_in_both_passes_only_when_it_is_asked_for(engine, precision, wanted):
    trainer = Trainer(small_job(precision=precision), engine=engine, device="meta")
    before = precisions()
    with Watch() as watch:
        trainer.step()
    products = watch.named("convolution", "mm.")
    assert any("backward" in name for name, *_ in products)
    assert {flags for *_, flags in products} == {(wanted, wanted)}
    assert precisions() == before
    assert torch.backends.cudnn.allow_tf32  # which PyTorch refuses to tell after a stray setting


def test_tf32_is_fp32_on_a_cpu_and_in_memory():
    jobs = [small_job(precision=each) for each in ("tf32", "fp32")]
    assert len({Trainer(job, device="cpu").step() for job in jobs}) == 1
    graphs = (open_model(job, "train").graph("train") for job in jobs)
    assert len({Footprint.of_training(graph, 1)._bits for graph in graphs}) == 1


PADDED_POOLS = [
    {
        "avg_pool": {
            "kernel": 3,
            "stride": stride,
            "pad": 1,
            "rounding": way,
            "count_padding": counts,
        }
    }
    for stride in (1, 2, 3)
    for way in ("floor", "ceil")
    for counts in (True, False)
]


@pytest.mark.parametrize(
    "layer",
    [
        *PADDED_POOLS[:2],
        {"lrn": {"within_channel": True}},
        {"pyramid_pool": {"mode": "avg", "levels": 3}},
    ],
    ids=str,
)
def test_pytorch_is_not_left_to_pad_an_average(layer):
    layers = [{"conv": 4}, layer, {"dense": 3}, "cross_entropy"]
    trainer = Trainer(
        {"inputs": {"x": [2, 3, 7, 9], "label": [2]}, "layers": layers}, device="meta"
    )
    with Watch() as watch:
        trainer.step({"x": noise(2, 3, 7, 9), "label": [0, 1]})
    pads = [arguments[4] for _, arguments, *_ in watch.named("avg_pool2d_backward")]
    assert pads and not np.any(pads)


class OffTheCpu(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("layer", PADDED_POOLS, ids=str)
def test_an_average_that_is_padded_beforehand_is_the_same(layer):
    pool = Subject([layer]).graph.nodes[0].layer
    for size in range(3, 9):
        x = torch.from_numpy(noise(2, 3, size, size + 1))
        got, want = (pooling.avg_pool(pool, None, each) for each in (x.as_subclass(OffTheCpu), x))
        assert error(got, want) < 1e-6


class TwoWorkers(ProcessGroup):
    """Stands for two workers, of which the other has a larger mean and variance."""

    def all_gather(self, x, sizes=None, axis=0):
        assert x.dtype == torch.float64
        return torch.cat([x, 2 * x + 1])


@pytest.mark.parametrize("shape", [(4, 6, 5, 5), (4, 6), (1, 6)])
def test_shared_batch_norm_keeps_its_activations_in_float32(shape):
    subject = Subject(["batch_norm"], {"x": list(shape)})
    (node,) = subject.graph.nodes
    stored = Engine(subject.graph.parameters, subject.point, "tuned", CPU).stored(node)
    x = torch.from_numpy(3 + noise(*shape)).requires_grad_()

    def run(batch_norm):
        context = PassContext(True, shards={node: Shard(TwoWorkers(), (len(x), 3))})
        y = batch_norm(node.layer, LayerContext(node, context, CPU, torch.float32), x, **stored)
        leaves = x, stored["weight"], stored["bias"]
        gradients = torch.autograd.grad(y, leaves, torch.from_numpy(noise(*shape, seed=1)))
        return y.detach(), *gradients, *context.statistics.values()

    with Watch() as watch:
        got = run(torch_plan.operations([node], ())[0].run)
    made = filter(torch.is_tensor, tree_leaves([results for _, _, results, _ in watch.calls]))
    assert max(x.numel() for x in made if x.dtype == torch.float64) <= 2 * 2 * shape[1]
    for own, want in zip(got, run(normalization.batch_norm), strict=True):
        assert error(own, want) < 1e-5


@pytest.fixture
def broken_gpus(monkeypatch):
    """Has the machine show two GPUs. Those whose numbers are added fail at their first kernel."""
    broken, real_ones = set(), torch.ones

    def ones(*shape, device):
        if device.index in broken:
            raise RuntimeError("CUDA error: no kernel image is available\nCompile with more flags")
        return real_ones(*shape)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", ones)
    return broken


@pytest.mark.parametrize(
    ("broken", "asked", "chosen"),
    [
        ([], (), "cuda:0"),
        ([], (1,), "cuda:1"),
        ([0], (), "cuda:1"),
        ([1], (1,), "cuda:0"),
        ([0, 1], (), "cpu"),
    ],
)
def test_auto_takes_a_gpu_only_if_it_computes(broken, asked, chosen, broken_gpus, said):
    broken_gpus.update(broken)
    assert str(devices.choose_device("auto", Cluster(gpus=asked))) == chosen
    assert [found.code for found in said] == ["device-changed"] * len(broken)
    assert all("no kernel image" in found.message for found in said)


def test_a_gpu_that_is_named_and_cannot_compute_is_refused(broken_gpus):
    broken_gpus.add(0)
    (found,) = refused(devices.choose_device, "cuda", Cluster())
    assert found.message == "cuda:0 cannot be used (CUDA error: no kernel image is available)"
