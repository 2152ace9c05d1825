"""Setting PyTorch's global flags within a block. Its `flags()` functions would reset the rest."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

_cuda_lock = threading.RLock()


@contextmanager
def setting(backend: object, **flags: object) -> Iterator[None]:
    """Set a backend's flags within a block.

    Only flags that differ are touched, so a thread never restores a value that another one has set.
    """
    current = {name: getattr(backend, name) for name in flags}
    changed = {name: value for name, value in current.items() if value != flags[name]}
    try:
        for name in changed:
            setattr(backend, name, flags[name])
        yield
    finally:
        for name, value in changed.items():
            setattr(backend, name, value)


@contextmanager
def cuda(*, autotune: bool, tf32: bool) -> Iterator[None]:
    """Set cuDNN and cuBLAS up for a pass.

    By default cuDNN rounds float32 operands to TF32, and cuBLAS may sum half products in half.
    PyTorch has these flags only for the whole process, so threads take turns to queue their passes.
    """
    backends = torch.backends
    precision = "tf32" if tf32 else "ieee"
    with (
        _cuda_lock,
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
    """Turn cuDNN off within a block, unless it is allowed."""
    return nullcontext() if allowed else setting(torch.backends.cudnn, enabled=False)


def onednn(*, allowed: bool) -> AbstractContextManager[None]:
    """Turn oneDNN off within a block, unless it is allowed."""
    return nullcontext() if allowed else setting(torch.backends.mkldnn, enabled=False)
