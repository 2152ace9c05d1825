"""Compiling a traced function to machine code, which is cached on disk.

The cache's key is a hash of the function's text, the CPU and LLVM's version, so an entry is never
stale. Without a folder that can be written, each process compiles for itself.
"""

import contextlib
import functools
import hashlib
import os
import threading
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from platformdirs import user_cache_path

from netwright.kernels.jit import target
from netwright.kernels.jit.ir import Function
from netwright.kernels.jit.target import Target

_ATTRIBUTES = 'nounwind "no-builtins" "min-legal-vector-width"="512" "prefer-vector-width"="512"'
_CHECKSUM_BYTES = 16
_addresses: dict[str, int] = {}
_lock = threading.Lock()


def module_text(function: Function, parameters: str) -> str:
    """Return the LLVM module that defines a traced function as `@entry`."""
    header = f"define void @entry({parameters}) {_ATTRIBUTES} {{"
    lines = header, *function.stack, *function.body, "ret void", "}", *function.declarations
    return "\n".join(lines)


def load(text: str, name: str) -> int:
    """Return the address of a module's function, compiling it unless the cache has it."""
    cpu = target.host()
    key = f"{text} {cpu.triple} {cpu.cpu} {cpu.feature_string} {llvm.llvm_version_info}"
    symbol = f"{name}_{_checksum(key.encode()).hex()}"
    with _lock:
        if symbol not in _addresses:
            if (code := _read(symbol)) is None:
                code = object_code(text.replace("@entry(", f"@{symbol}(", 1), cpu)
                _write(symbol, code)
            engine = _linker()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[symbol] = engine.get_function_address(symbol)
        return _addresses[symbol]


def object_code(text: str, cpu: Target) -> bytes:
    """Compile a module. Kernels come vectorised and unrolled, so LLVM is to do neither."""
    machine = _machine(cpu)
    module = llvm.parse_assembly(text)
    module.triple = cpu.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


def _file(symbol: str) -> Path:
    """Return an entry's file. This raises RuntimeError for a user who has no home folder."""
    folder = os.environ.get("NETWRIGHT_CACHE") or user_cache_path("netwright", False)
    return Path(folder, f"{symbol}.o").expanduser()


def _checksum(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_CHECKSUM_BYTES).digest()


def _read(symbol: str) -> bytes | None:
    """Return an entry's code, or None if it is missing, damaged or still being written."""
    try:
        data = _file(symbol).read_bytes()
    except (OSError, RuntimeError):
        return None
    code = data[_CHECKSUM_BYTES:]
    return code if data.startswith(_checksum(code)) else None


def _write(symbol: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        file = _file(symbol)
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        file.write_bytes(_checksum(code) + code)


def _new_machine(cpu: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(cpu.triple).create_target_machine(
        cpu.cpu, cpu.feature_string, reloc="static" if cpu.is_x86 else "default", jit=True
    )


_machine = functools.cache(_new_machine)


@functools.cache
def _linker() -> Any:
    """Return the engine that holds all code in memory. It owns a target machine of its own."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(target.host()))


# A fork waits for a compilation, so that the child does not inherit a lock that nobody releases.
if os.name == "posix":
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
