"""PyTorch's global flags, set for a while. Its own `flags` functions would reset the others."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


@contextmanager
def setting(backend: object, **flags: object) -> Iterator[None]:
    before = {name: getattr(backend, name) for name in flags}
    try:
        for name, value in flags.items():
            setattr(backend, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(backend, name, value)


def cudnn(*, allowed: bool) -> AbstractContextManager[None]:
    return setting(torch.backends.cudnn, enabled=torch.backends.cudnn.enabled and allowed)


def onednn(*, allowed: bool) -> AbstractContextManager[None]:
    return setting(torch.backends.mkldnn, enabled=torch.backends.mkldnn.enabled and allowed)


def summing_in_fp32() -> AbstractContextManager[None]:
    """By default, cuBLAS may add up the parts of a product in half."""
    return setting(
        torch.backends.cuda.matmul,
        allow_fp16_reduced_precision_reduction=False,
        allow_bf16_reduced_precision_reduction=False,
    )
