"""Small jobs to plant a fault in, and the findings that `check` reports for them."""

from helpers import small_job

import netwright


def alarms(job, *arguments, **keywords):
    """Return the errors and warnings that `check` finds."""
    findings = netwright.check(job, *arguments, **keywords)
    return [finding for finding in findings if finding.severity != "note"]


def named(job, *arguments, **keywords):
    """Return the code and the layer of each error and warning."""
    return [(finding.code, finding.layer) for finding in alarms(job, *arguments, **keywords)]


def job_of(*layers, batch=8, **solver):
    """Return the small job with these layers, and then a dense head and a loss."""
    job = small_job(**solver)
    job["data"]["batch"] = batch
    return job | {"layers": [*layers, {"dense": {"name": "head", "units": 3}}, "cross_entropy"]}


def filled(kind, size, **inits):
    """Return a conv or dense layer with an initialiser for each of the given roles."""
    (option,) = {"conv": ["filters"], "dense": ["units"]}[kind]
    return {kind: {option: size, "params": {role: {"init": x} for role, x in inits.items()}}}
