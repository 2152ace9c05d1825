"""Print the table of speed targets, with the ratios of one run.

    python benchmarks/targets.py [PART...] [--net NAME] [--device cuda] [--chart FILE.svg]

docs/performance.md has the method. The parts that time published models read their configs from
`--corpus`, and are left out, with a message, if that folder is missing.
"""

import argparse
import importlib
import sys
from pathlib import Path

from chart import chart
from harness import Options, Row

# Imported when they run, so that a contender's process loads only what it needs.
PARTS = {
    "training": "training.steps",
    "loading": "overheads.loading",
    "memory": "training.memory",
    "inference": "inference.float_nets",
    "binary-layers": "inference.binary_layers",
    "binary-nets": "inference.binary_nets",
    "guard": "overheads.guard",
    "starting": "overheads.starting",
}
NEED_CORPUS = {"loading", "inference", "binary-nets", "starting"}
ON_ANY_DEVICE = {"training", "guard"}


def markdown_row(row: Row) -> str:
    """Format a row of the table, with a mark if it misses its target."""
    figures = (
        f"{x:,.{2 if x < 10 else 1 if x < 100 else 0}f} {row.unit}" if row.unit else ""
        for x in (row.theirs, row.ours)
    )
    verdict = (
        "" if row.target is None else f"{row.target:.2f}" + " **missed**" * (row.ratio < row.target)
    )
    return f"| {' | '.join([row.label, row.peer, *figures, f'{row.ratio:.2f}', verdict])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--net", action="append", default=[], help="only this net")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--corpus", type=Path, default=Path(__file__).parents[2] / "shared/corpus")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    options = Options(args.rounds, args.device, not args.no_compile, args.corpus, args.net)
    rows = []

    print("| what | peer | peer's | ours | ratio | must be |\n|---|---|--:|--:|--:|--:|")
    for part in args.parts:
        if part in NEED_CORPUS and not args.corpus.is_dir():
            print(f"{part} is left out: {args.corpus} is missing", file=sys.stderr)
        elif args.device != "cpu" and part not in ON_ANY_DEVICE:
            print(f"{part} is left out: it is for the CPU", file=sys.stderr)
        else:
            module, function = PARTS[part].split(".")
            for row in getattr(importlib.import_module(module), function)(options):
                rows.append(row)
                print(markdown_row(row), flush=True)
    if args.chart:
        args.chart.write_text(chart([row for row in rows if not row.label.startswith("the guard")]))


if __name__ == "__main__":
    main()
