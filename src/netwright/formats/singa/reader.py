"""Reading a job.conf as a job's document."""

import re
from pathlib import Path

from netwright.findings import Faults, Location, input_error
from netwright.formats.proto import text_format
from netwright.formats.proto.schema import Message, bind
from netwright.formats.readers import JobReader
from netwright.formats.singa.fields import JOB
from netwright.formats.singa.net import translate_net
from netwright.formats.singa.solver import translate_solver
from netwright.spec.document import Section

_SIGN = re.compile(r"^[^#\n]*\b(neuralnet|train_one_batch|train_steps)\s*[:{<]", re.MULTILINE)
_ALGORITHMS = {"kCD": "contrastive divergence, for RBMs", "kBPTT": "recurrent nets"}


def recognises(text: str) -> bool:
    """Return whether a text has a field that only SINGA's jobs have."""
    return _SIGN.search(text) is not None


def parse(text: str, path: Path) -> Message:
    """Return the checked fields of a job.conf."""
    entries = text_format.parse(text, path)
    for entry in entries:
        if entry.name == "model":
            message = "a top-level 'model' block is from before SINGA 0.1, and is not supported"
            raise input_error("unsupported", message, entry.location)
    return bind(entries, JOB, Location(path, 1))


def read(text: str, path: Path) -> Section:
    """Return the document of a job.conf, or raise InputError with every fault in it."""
    conf = parse(text, path)
    _require_backpropagation(conf)
    job = Section(conf.location, name=conf["name"] or path.stem, cluster=_cluster(conf))
    conf.into(job, weights="checkpoint_path")

    faults = Faults()
    with faults.gathering():
        job["solver"] = translate_solver(conf)
    with faults.gathering():
        job["data"], layers = translate_net(conf)
        job.put("layers", layers, conf.at("neuralnet"))
    for extension in conf.extensions:
        message = f"{extension.name} belongs to user C++ code, which cannot be run"
        faults.add(input_error("unsupported", message, extension.location))
    faults.raise_any()

    return job


def _require_backpropagation(conf: Message) -> None:
    batch = conf["train_one_batch"]
    algorithm = batch["alg"]
    location = batch.at("alg")
    if algorithm in _ALGORITHMS:
        message = f"alg {algorithm} ({_ALGORITHMS[algorithm]}) is not supported, only kBP"
        raise input_error("unsupported", message, location)
    if batch["user_alg"]:
        message = f"user_alg '{batch['user_alg']}' is user C++ code, which cannot be run"
        raise input_error("unsupported", message, batch.at("user_alg"))
    if algorithm != "kBP":
        fix = "add train_one_batch { alg: kBP }"
        raise input_error("missing-field", "the job names no algorithm", location, fix=fix)


def _cluster(conf: Message) -> Section:
    cluster = conf.into(Section(conf.at("cluster")), gpus="gpu")
    conf["cluster"].into(
        cluster,
        workers="nworkers_per_group",
        groups="nworker_groups",
        servers="nservers_per_group",
        server_groups="nserver_groups",
        sync_every="sync_freq",
    )
    return cluster


READER = JobReader(recognises, lambda job: read(job.text, job.path))
