"""SINGA's input layers as feeds."""

from netwright.findings import input_error
from netwright.formats.proto.schema import Message
from netwright.spec.document import Section

# Each input layer's backend, and the store format that it amounts to.
DATASET_TYPES = {"kRecordInput": ("kvfile", "kvfile"), "kCSVInput": ("textfile", "csv")}


def translate_dataset(layer: Message, label_name: str) -> Section:
    name, dataset = layer["name"], layer["store_conf"]
    backend, dataset_format = DATASET_TYPES[layer["type"]]
    if dataset["backend"] not in (backend, ""):
        message = f'{layer["type"]} reads the backend "{backend}", not "{dataset["backend"]}"'
        raise input_error("unsupported", message, dataset.at("backend"), layer=name)
    for required in ("path", "shape"):
        if required not in dataset:
            raise input_error(
                "missing-field", f"store_conf needs '{required}'", dataset.location, layer=name
            )

    data_source = Section(
        layer.location, name=name, label_name=label_name, format=dataset_format, shuffle=False
    )
    dataset.into(
        data_source, source="path", shape="shape", labelled="has_label", random_skip="random_skip"
    )
    # Several sizes are one for each worker. Before 0.3, none meant 1.
    data_source.put("batch", sum(dataset["batchsize"] or [1]), dataset.at("batchsize"))
    for key in ("mean", "std"):
        dataset.into(
            data_source, **{key: f"{key}_file" if dataset[f"{key}_file"] else f"{key}_value"}
        )
    if dataset_format == "csv" and dataset["separator"] != ",":
        dataset.into(data_source, separators="separator")
    return data_source
