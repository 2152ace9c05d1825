"""`check`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.diagnose.checker import Examination
from netwright.findings import FindingsError, InputError


def check(
    output: Output, source: Path, weights: Sequence[Path] | None, deep: bool, common: Common
) -> None:
    examination = Examination(deep, common.engine, common.device)
    findings = examination.of(source, weights, common.settings, common.shapes).findings
    for found in findings:
        output.report(found)
    counts = Counter(found.severity for found in findings)
    output.say(f"Looked at {'; '.join(examination.looked_at)}.")
    faults = [f"{counts[k]} {k}{'s' * (counts[k] > 1)}" for k in ("error", "warning") if counts[k]]
    output.say(f"Found {' and '.join(faults) or 'no fault'}.", "bold")
    if counts["error"]:
        raise (InputError if examination.refused else FindingsError)(*findings)
