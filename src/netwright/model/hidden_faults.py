"""Finding the faults that a typo hides, so that the user hears of them all in one go."""

import contextlib
from collections.abc import Callable

from netwright.findings import Faults, Finding, redirect_findings
from netwright.formats import typos
from netwright.spec.document import overlooking_unknown_fields
from netwright.spec.job import Job


def refuse_with_hidden_faults(
    faults: list[Finding], read: Callable[[list[Finding]], Job], build: Callable[[Job], object]
) -> None:
    """Raise a refused job's faults with those that its typos hide. Return if it has no typos.

    `read` reads the job with the corrections that some findings suggest, and `build` builds its
    net. If the corrected job is still refused, a second try overlooks its unknown fields.
    """
    mendable = list(filter(typos.is_mendable, faults))
    if not mendable:
        return
    others = set(faults).difference(mendable)
    reported = faults
    for leniency in (contextlib.nullcontext, overlooking_unknown_fields):
        job = None
        attempt = Faults()
        with redirect_findings(lambda _: None), attempt.gathering(), leniency():
            job = read(mendable)
            # The job can be read now, so its other faults were caused by the typos.
            reported = [fault for fault in reported if fault not in others]
            build(job)
        reported = [*reported, *_elsewhere(attempt.found, reported)]
        if job is not None:
            break
    combined = Faults()
    combined.found = reported
    combined.raise_any()


def _elsewhere(faults: list[Finding], reported: list[Finding]) -> list[Finding]:
    """Return the faults in layers and lines of which nothing is reported yet.

    A suggestion may be wrong, so nothing more is said of its own line and layer.
    """
    lines = {(fault.file, fault.line) for fault in reported if fault.line}
    layers = {fault.layer for fault in reported}
    return [
        fault
        for fault in faults
        if fault.layer and fault.layer not in layers and (fault.file, fault.line) not in lines
    ]
