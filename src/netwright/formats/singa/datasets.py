"""Translating SINGA's input layers to data sources."""

from netwright.findings import input_error
from netwright.formats.proto.schema import Message
from netwright.spec.document import Section

# Each input layer's backend, and the dataset format that it amounts to.
DATASET_TYPES = {"kRecordInput": ("kvfile", "kvfile"), "kCSVInput": ("textfile", "csv")}


def translate_dataset(layer: Message, label_name: str) -> Section:
    """Return the data source that an input layer's `store_conf` describes."""
    name = layer["name"]
    store_conf = layer["store_conf"]
    backend, dataset_format = DATASET_TYPES[layer["type"]]
    if store_conf["backend"] not in (backend, ""):
        message = f'{layer["type"]} reads the backend "{backend}", not "{store_conf["backend"]}"'
        raise input_error("unsupported", message, store_conf.at("backend"), layer=name)
    for required in ("path", "shape"):
        if required not in store_conf:
            message = f"store_conf needs '{required}'"
            raise input_error("missing-field", message, store_conf.location, layer=name)

    source = Section(
        layer.location, name=name, label_name=label_name, format=dataset_format, shuffle=False
    )
    store_conf.into(
        source, source="path", shape="shape", labelled="has_label", random_skip="random_skip"
    )
    # Several sizes are one for each worker. Before 0.3, none meant 1.
    source.put("batch", sum(store_conf["batchsize"] or [1]), store_conf.at("batchsize"))
    for key in ("mean", "std"):
        field = f"{key}_file" if store_conf[f"{key}_file"] else f"{key}_value"
        store_conf.into(source, **{key: field})
    if dataset_format == "csv" and store_conf["separator"] != ",":
        store_conf.into(source, separators="separator")
    return source
