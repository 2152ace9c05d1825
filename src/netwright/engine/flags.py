"""PyTorch's global flags, set for a while. Its own `flags` functions would reset the others."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

_cuda_turn = threading.RLock()


@contextmanager
def setting(backend: object, **flags: object) -> Iterator[None]:
    """Set those flags that differ. A thread that finds another's value so never restores it."""
    found = {name: getattr(backend, name) for name in flags}
    before = {name: value for name, value in found.items() if value != flags[name]}
    try:
        for name in before:
            setattr(backend, name, flags[name])
        yield
    finally:
        for name, value in before.items():
            setattr(backend, name, value)


@contextmanager
def cuda(*, autotune: bool, tf32: bool) -> Iterator[None]:
    """Set cuDNN and cuBLAS up for a pass.

    By default cuDNN rounds float32 operands to TF32, and cuBLAS may sum half products in half.
    PyTorch has these flags only for the whole process, so threads take turns to queue their passes.
    """
    backends, precision = torch.backends, "tf32" if tf32 else "ieee"
    with (
        _cuda_turn,
        setting(backends.cudnn, benchmark=autotune or backends.cudnn.benchmark),
        setting(backends.cudnn.conv, fp32_precision=precision),  # type: ignore[attr-defined]
        setting(backends.cudnn.rnn, fp32_precision=precision),
        setting(
            backends.cuda.matmul,
            fp32_precision=precision,
            allow_fp16_reduced_precision_reduction=False,
            allow_bf16_reduced_precision_reduction=False,
        ),
    ):
        yield


def cudnn(*, allowed: bool) -> AbstractContextManager[None]:
    return nullcontext() if allowed else setting(torch.backends.cudnn, enabled=False)


def onednn(*, allowed: bool) -> AbstractContextManager[None]:
    return nullcontext() if allowed else setting(torch.backends.mkldnn, enabled=False)
