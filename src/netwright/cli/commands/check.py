"""The `check` command, which looks for faults in a job without training it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from netwright.cli.options import CommonOptions
from netwright.cli.output import Output
from netwright.cli.results import Result
from netwright.diagnose.checker import Checker
from netwright.findings import FindingsError, InputError


def check(
    output: Output, source: Path, weights: Sequence[Path] | None, deep: bool, common: CommonOptions
) -> Result:
    """Print the findings and count them. If any is an error, raise them."""
    checker = Checker(deep, common.engine, common.device)
    findings = checker.run(source, weights, common.settings, common.shapes).findings
    for found in findings:
        output.report(found)
    counts = Counter(found.severity for found in findings)
    output.say(f"Looked at {'; '.join(checker.looked_at)}.")
    faults = [_counted(counts[word], word) for word in ("error", "warning") if counts[word]]
    output.say(f"Found {' and '.join(faults) or 'no fault'}.", "bold")
    if counts["error"]:
        raise (InputError if checker.refused else FindingsError)(*findings)
    return Result()


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count > 1 else ''}"
