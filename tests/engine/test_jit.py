"""The compiler of the kernels, their programs, and their elementary functions."""

import itertools
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import noise
from subjects import Subject, check

import netwright
from netwright.engine.cpu import methods
from netwright.engine.cpu.copies import copy
from netwright.engine.cpu.epilogue_plan import EpiloguePlan
from netwright.engine.cpu.recording import Recording
from netwright.kernels.expressions import call, load
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit import compiler, kernel, replay, target, thread_pool
from netwright.kernels.jit.ir import Word
from netwright.kernels.jit.memory import Buffer, allocate, constant, plan_arena
from netwright.kernels.jit.program import Program, Recorder
from netwright.kernels.jit.target import Target

EVERY_KERNEL = [
    *({"conv": {"filters": 35, "stride": 2}}, "batch_norm", "mish", {"conv": 35}, "max_pool"),
    *({"conv": {"filters": 35, "depthwise": True}}, "lrn", "global_pool"),
]
INPUTS = {"x": [4, 3, 40, 40]}
AVX2 = {"avx", "avx2", "fma"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
TARGETS = {
    "AVX2": Target("x86_64-unknown-linux-gnu", "haswell", frozenset(AVX2)),
    "AVX-512": Target("x86_64-unknown-linux-gnu", "skylake-avx512", frozenset(AVX512)),
    "Arm": Target("aarch64-unknown-linux-gnu", "neoverse-n1", frozenset({"neon"})),
}


@pytest.fixture
def on_target(monkeypatch, any_size):
    """Plans and traces for another CPU, and leaves nothing of that in the caches."""

    def use(cpu):
        monkeypatch.setattr(target, "host", lambda: cpu)
        monkeypatch.setattr(kernel, "_entry_point", kernel._entry_point.__wrapped__)
        monkeypatch.setattr(methods, "choose", methods.choose.__wrapped__)

    return use


@pytest.mark.parametrize("name", TARGETS)
def test_every_kernel_compiles_for(name, on_target, monkeypatch):
    compiled = {}

    def compile_only(text, kernel_name):
        if kernel_name not in compiled:
            compiled[kernel_name] = compiler.object_code(text, TARGETS[name])
        return 0

    on_target(TARGETS[name])
    monkeypatch.setattr(compiler, "load", compile_only)
    monkeypatch.setattr(Program, "_run", lambda *_: None)
    Subject(EVERY_KERNEL, INPUTS).run("tuned", True, dtype=torch.float32)
    binary = {"inputs": {"x": [1, 40, 6, 6]}, "layers": ["batch_norm", {"binary_conv": 8}]}
    netwright.load(binary, engine="tuned").predict({"x": noise(1, 40, 6, 6)})
    compile_only(replay.worker_text(), "replay")

    modules = "batch_norm copying depthwise direct elementwise lrn pooling winograd xnor replay"
    assert all(any(each.startswith(module) for each in compiled) for module in modules.split())
    machine = 183 if name == "Arm" else 62  # in the header of an ELF file
    assert {code[18] for code in compiled.values()} == {machine}


@pytest.mark.parametrize("width", [4, 8, 16])
def test_the_tiles_of_other_cpus_give_the_same_answers(width, on_target):
    @dataclass(frozen=True)
    class Wider(Target):
        lanes = width
        registers = 16 if width == 8 else 32

    host = target.host()
    on_target(Wider(host.triple, host.cpu, host.features))
    check(Subject(EVERY_KERNEL, INPUTS), True, has_derivative=False)


def test_a_run_time_value_cannot_decide_at_compile_time():
    with pytest.raises(TypeError, match="when"):
        bool(Word("%x"))


def evaluate(name, x):
    y = np.empty_like(x)
    source, result = (FeatureMap.vector(constant(array), len(x)) for array in (x, y))
    EpiloguePlan.storing(result, call(name, load(source))).run(recorder := Recorder())
    recorder.finish().run()
    return y


@pytest.mark.parametrize(
    ("name", "function", "floor"),
    [
        ("exp", torch.exp, 1e-44),
        ("log", torch.log, 1e-8),
        ("sigmoid", torch.sigmoid, 1e-34),
        ("tanh", torch.tanh, 0),
        ("softplus", lambda x: F.softplus(x, threshold=100), 1e-44),
        ("tanh_softplus", lambda x: F.softplus(x).tanh(), 1e-34),
        ("normal_cdf", torch.special.ndtr, 3e-7),
    ],
)
def test_elementary_functions_over_the_whole_range(name, function, floor):
    sizes = np.concatenate([np.geomspace(1e-38, 3e38, 3000), np.linspace(0, 120, 3000), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan, 1e-42 * (name == "log")]]).astype(np.float32)
    wanted = function(torch.from_numpy(x).double()).float().numpy()
    np.testing.assert_allclose(evaluate(name, x), wanted, rtol=1e-6, atol=floor)


@pytest.mark.parametrize("seed", range(12))
def test_any_strided_copy(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 7, random.integers(1, 5))
    shape[-1] *= (1, 700)[seed % 3 == 0]
    source = noise(*shape)[..., :: 1 + seed % 2].transpose(random.permutation(len(shape)))
    result = np.zeros(source.shape, np.float32)
    axes = zip(source.shape, source.strides, result.strides, strict=True)
    recorder = Recorder(1 + seed % 4)
    copy(recorder, constant(source), constant(result), [(n, a // 4, b // 4) for n, a, b in axes])
    recorder.finish().run()
    assert np.array_equal(result, source)


def test_buffers_share_the_arena_only_if_their_lives_do_not_overlap():
    random = np.random.default_rng(0)
    lives = {
        Buffer(int(size)): (start, start + int(length))
        for start, (size, length) in enumerate(random.integers(1, [5000, 9], (200, 2)))
    }
    offsets, size = plan_arena(lives)
    for a, b in itertools.combinations(lives, 2):
        if lives[b][0] <= lives[a][1]:
            assert offsets[a] + a.size <= offsets[b] or offsets[b] + b.size <= offsets[a]
    peak = max(sum(x.size for x, (a, b) in lives.items() if a <= t <= b) for t in range(200))
    assert peak <= size < 1.3 * peak


@pytest.mark.parametrize("real_threads", [1, 3])
def test_a_program_completes_however_many_threads_come(real_threads):
    x, y = noise(50_000), np.zeros(50_000, np.float32)
    recorder = Recorder(threads=5)
    places = [constant(x), *(allocate(len(x)) for _ in range(20)), constant(y)]
    for source, result in itertools.pairwise(places):
        copy(recorder, source + (len(x) - 1000), result, [(50, -1000, 1000), (1000, 1, 1)])
    before = thread_pool.num_threads()
    torch.set_num_threads(real_threads)
    try:
        recorder.finish().run()
    finally:
        torch.set_num_threads(before)
    assert np.array_equal(y.reshape(50, -1), x.reshape(50, -1)[::-1])


def test_a_whole_net_is_one_native_call_in_each_pass(any_size, monkeypatch):
    job = {"inputs": INPUTS | {"label": [4]}, "layers": [*EVERY_KERNEL, {"dense": 3}]}
    net, batch = netwright.load(job), {"x": noise(4, 3, 40, 40)}
    trainer = netwright.Trainer(job | {"layers": [*job["layers"], "cross_entropy"]})
    calls = []
    for run, count in (
        (lambda: net.predict(batch), 1),
        (lambda: trainer.step(batch | {"label": [0, 1, 2, 0]}), 5),  # the norm, and two updates
    ):
        run()
        with monkeypatch.context() as patch:
            real = thread_pool.parallel_for
            patch.setattr(thread_pool, "parallel_for", lambda *x, f=real: calls.append(f(*x)))
            patch.setattr(Recording, "__init__", lambda *_: pytest.fail("it was recorded again"))
            calls.clear()
            run()
        assert len(calls) == count


def test_compiled_code_is_cached_and_a_damaged_entry_is_compiled_again(tmp_path):
    script = """
import sys
from netwright.kernels import norms
from netwright.kernels.jit import compiler
import numpy as np

compiled = []
real = compiler.object_code
compiler.object_code = lambda *given: compiled.append(1) or real(*given)
x = np.ones(100, np.float32)
assert norms.squared_norms([x.ctypes.data], (100,)) == [100]
print(len(compiled))
"""

    def compilations(folder):
        environment = os.environ | {"NETWRIGHT_CACHE": str(folder)}
        return int(subprocess.check_output([sys.executable, "-c", script], env=environment))

    assert compilations(tmp_path / "cache") == 2
    damaged = min((tmp_path / "cache").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert compilations(tmp_path / "cache") == 1
    assert compilations(damaged / "cannot be made") == 2
