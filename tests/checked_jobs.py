"""Small jobs to plant a fault in, and what `check` says of them."""

from helpers import small_job

import netwright


def alarms(job, *arguments, **keywords):
    found = netwright.check(job, *arguments, **keywords)
    return [each for each in found if each.severity != "note"]


def named(job, *arguments, **keywords):
    return [(each.code, each.layer) for each in alarms(job, *arguments, **keywords)]


def job_of(*layers, batch=8, **solver):
    job = small_job(**solver)
    job["data"]["batch"] = batch
    return job | {"layers": [*layers, {"dense": {"name": "head", "units": 3}}, "cross_entropy"]}


def filled(kind, size, **inits):
    (option,) = {"conv": ["filters"], "dense": ["units"]}[kind]
    return {kind: {option: size, "params": {role: {"init": x} for role, x in inits.items()}}}
