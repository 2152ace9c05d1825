"""The CPU that kernels are compiled for."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """A CPU, in LLVM's names."""

    triple: str
    cpu: str
    features: frozenset[str]
    missing: frozenset[str] = frozenset()
    """The features that it lacks. A virtual machine may hide some that the CPU's name implies."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @functools.cached_property
    def feature_string(self) -> str:
        signed = [f"+{name}" for name in self.features] + [f"-{name}" for name in self.missing]
        return ",".join(sorted(signed))

    @functools.cached_property
    def lanes(self) -> int:
        """The number of floats in a vector register."""
        return 16 if "avx512f" in self.features else 8 if "avx" in self.features else 4

    @functools.cached_property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.is_x86 and "avx512f" not in self.features else 32


@functools.cache
def host() -> Target:
    """Return this machine's CPU."""
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # on some systems LLVM knows them only by the CPU's name
        features = {}
    present = frozenset(name for name, is_present in features.items() if is_present)
    return Target(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), present, frozenset(features) - present
    )


def lanes() -> int:
    """Return the number of floats in one of this machine's vector registers."""
    return host().lanes
