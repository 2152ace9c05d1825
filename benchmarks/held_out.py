"""Training and inference on nets that netwright is not tuned on. They have no targets."""

from collections.abc import Iterator

import inference
import training
from harness import BEFORE, NETS, Options
from rows import Row, speedup
from twins.held_out import TITLES


def nets(options: Options) -> Iterator[Row]:
    """Compare each held-out net with the better eager PyTorch, and with the fastest runtime."""
    for name in filter(options.wants, TITLES):
        label = f"{TITLES[name]} (held out)"
        timings = training.time_steps(name, training.EAGER, options)
        yield speedup(f"training, {label}", timings, training.EAGER)
        if options.against:
            yield speedup(f"training, {label}", timings, [BEFORE])
        model = inference.Model(NETS / f"{name}.yaml", 224, ["dense1"], has_labels=True)
        yield from inference.against_runtimes(model, label, options, None)
