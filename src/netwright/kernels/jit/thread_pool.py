"""PyTorch's thread pool, on which the kernels run, reached through its stable C interface.

A second pool would fight with it for the cores.
"""

import ctypes
import functools
import os
import sys

import torch

_SOFT_PAUSE = 1

# Outside Windows, a library's handle also finds the symbols of those that it is linked to.
_library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
_parallel_for = _library.torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2


def num_threads() -> int:
    """Return the number of threads that PyTorch gives the calling thread."""
    return torch.get_num_threads()


def parallel_for(function: int, count: int, context: int) -> None:
    """Divide `range(count)` among the threads, and wait for them without holding the GIL.

    `function` is the address of a C function that takes the start and the stop of a thread's range,
    and the address `context`.
    """
    if _parallel_for(0, count, 1, function, context):
        raise RuntimeError("PyTorch could not run a kernel on its threads")


# A forked child would wait forever for the workers of GNU OpenMP, which it does not inherit. So the
# forking thread lets its idle workers go, and both processes start new ones when they need them.
if sys.platform == "linux" and torch.backends.openmp.is_available():
    os.register_at_fork(before=functools.partial(_library.omp_pause_resource_all, _SOFT_PAUSE))
