"""Users' own layers: `torch.nn.Module`s that a job can name."""

import importlib.util
import json
import random
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from netwright.engine.context import LayerContext
from netwright.engine.ops.registry import op
from netwright.findings import FindingsError, Location, input_error
from netwright.spec.layers import Layer
from netwright.spec.layers.plugin import PLUGINS, DryRun, Plugin
from netwright.spec.params import Slot
from netwright.spec.types import Shape

M = TypeVar("M", bound=type[nn.Module])

_IMPORTED: list[Path] = []
_lock = threading.RLock()
"""Plugins run one at a time, since a call changes its module and the global generators."""


def layer(name: str) -> Callable[[M], M]:
    """Make a `torch.nn.Module` class a layer type that any job can name.

    It is built with the layer's options as keywords, takes the layer's inputs as positional
    arguments, and returns a tensor or a tuple. Its parameters are trained like any layer's,
    and are saved with its buffers. If it returns a scalar, it is a loss.
    """

    def register(cls: M) -> M:
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise TypeError(f"@netwright.layer({name!r}) takes a subclass of torch.nn.Module")
        PLUGINS[name] = _Registered(cls)
        return cls

    return register


def import_plugin(path: Path) -> None:
    """Run a file of the user's, so that its layers are registered."""
    name = f"netwright_plugin_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None or not path.is_file():
        raise input_error(
            "missing-file", "a plugin should be a .py file that exists", Location(path)
        )
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        line = error.lineno if isinstance(error, SyntaxError) else _line_in(path, error)
        raise input_error(
            "plugin-failed", f"{type(error).__name__}: {error}", Location(path, line)
        ) from error
    _IMPORTED.append(path.absolute())


def plugin_files(layers: Iterable[Layer]) -> list[Path]:
    """Return the files that another process must load as plugins to have these layers.

    A main script is left out, since loading it would run it.
    """
    modules = (PLUGINS.get(layer.module) for layer in layers if isinstance(layer, Plugin))
    sources = (module.file for module in modules if isinstance(module, _Registered))
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    files = [*_IMPORTED, *(Path(file).absolute() for file in sources if file and file != script)]
    return [file for file in dict.fromkeys(files) if file.is_file()]


def _line_in(path: Path, error: Exception) -> int | None:
    """Return the innermost line of a traceback that is in this file."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == path.resolve()]
    return lines[-1] if lines else None


class _Registered:
    """A plugin's class, with an instance for each layer. Their own tensors are never trained."""

    def __init__(self, cls: type[nn.Module]) -> None:
        self._cls = cls
        self._instances: dict[tuple[str, str], nn.Module] = {}

    @property
    def file(self) -> str | None:
        return getattr(sys.modules.get(self._cls.__module__), "__file__", None)

    def instance(self, spec: Plugin) -> nn.Module:
        """Return a layer's module, which is built on first use with a seed from its name."""
        key = spec.name, json.dumps(spec.options, default=str)
        if key not in self._instances:
            seed = zlib.crc32(spec.name.encode())
            with _lock, torch.random.fork_rng(devices=[]), _seeded(seed):
                torch.default_generator.manual_seed(seed)
                self._instances[key] = self._cls(**spec.options)
        return self._instances[key]

    def __call__(self, spec: Plugin, shapes: Sequence[Shape]) -> DryRun:
        """Run the module on zeros, to find its output shapes and its tensors."""
        with (
            _lock,
            self.reporting_errors(spec),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            _seeded(0),
        ):
            module = self.instance(spec).eval()
            outputs = _as_tuple(module(*(torch.zeros(shape) for shape in shapes)))
            learned = {name for name, tensor in module.named_parameters() if tensor.requires_grad}
            slots = {
                name: Slot(
                    tuple(tensor.shape), tensor.float().numpy(), name in learned, tensor.ndim > 1
                )
                for name, tensor in _tensors(module).items()
            }
            return DryRun([tuple(output.shape) for output in outputs], slots)

    @contextmanager
    def reporting_errors(self, spec: Plugin, fix: str | None = None) -> Iterator[None]:
        """Turn an error in the user's code into a finding that names its line."""
        try:
            yield
        except FindingsError:
            raise
        except Exception as error:
            line = _line_in(Path(self.file), error) if self.file else None
            where = f" at {self.file}:{line}" if line else ""
            message = f"{spec.module} raised {type(error).__name__}{where}: {error}"
            raise spec.fault("plugin-failed", message, fix=fix) from error


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python and NumPy, and then put them back as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: t.detach() for name, t in (*module.named_parameters(), *module.named_buffers())}


def _row_major_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _as_tuple(outputs: object) -> tuple[Tensor, ...]:
    tensors = tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)
    if not all(isinstance(output, Tensor) for output in tensors):
        raise TypeError(
            f"forward returned {type(outputs).__name__}, not a tensor or a tuple of them"
        )
    return tensors


@op(Plugin)
def plugin(
    spec: Plugin, call: LayerContext, /, *inputs: Tensor, **stored: Tensor
) -> tuple[Tensor, ...]:
    with _lock:
        return _forward(spec, call, inputs, stored)


def _forward(
    spec: Plugin, call: LayerContext, inputs: tuple[Tensor, ...], stored: dict[str, Tensor]
) -> tuple[Tensor, ...]:
    """Run a plugin on the engine's tensors, and record the buffers that it updates."""
    registered = PLUGINS[spec.module]
    assert isinstance(registered, _Registered)
    module = registered.instance(spec).train(call.training)
    # Plain copies, since users' code may call .view() or work in place.
    inputs = tuple(map(_row_major_copy, inputs))
    # A 1x1 kernel that is channels-last also counts as contiguous, and has to be copied anyway.
    stored = {
        role: _row_major_copy(x) if x.ndim == 4 else x.contiguous() for role, x in stored.items()
    }
    buffers = {}
    for role, buffer in module.named_buffers():
        dtype = stored[role].dtype if buffer.is_floating_point() else buffer.dtype
        buffers[role] = stored[role].to(dtype, copy=True)
    devices = [call.device] if call.device.type == "cuda" else []
    # Half inputs meet fp32 parameters, which is what modules are written for under autocast.
    mixed = call.context.mixed
    half = mixed.half if mixed and any(x.dtype == mixed.half for x in inputs) else None
    if half and call.device.type == "meta":  # which has no autocast
        inputs = tuple(x.float() for x in inputs)
        half = None
    autocast = torch.autocast(call.device.type, half) if half else nullcontext()
    fix = "if it cannot work in half, give the layer `precision: fp32`" if half else None
    seed = (call.key() + call.context.first_sample) % 2**63
    with (
        registered.reporting_errors(spec, fix),
        torch.random.fork_rng(devices),
        _seeded(seed),
        autocast,
    ):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        tensors = stored | buffers
        outputs = _as_tuple(torch.func.functional_call(module, tensors, inputs))
    for role in buffers if call.training else ():
        call.keep(role, tensors[role])
    return outputs
