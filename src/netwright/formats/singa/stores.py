"""SINGA's input layers as feeds."""

from netwright.findings import refusal
from netwright.formats.proto.schema import Message
from netwright.spec.document import Section

# Each input layer's backend, and the store format that it amounts to.
STORE_TYPES = {"kRecordInput": ("kvfile", "kvfile"), "kCSVInput": ("textfile", "csv")}


def translate_store(layer: Message, label_name: str) -> Section:
    name, store = layer["name"], layer["store_conf"]
    backend, store_format = STORE_TYPES[layer["type"]]
    if store["backend"] not in (backend, ""):
        message = f'{layer["type"]} reads the backend "{backend}", not "{store["backend"]}"'
        raise refusal("unsupported", message, store.at("backend"), layer=name)
    for required in ("path", "shape"):
        if required not in store:
            raise refusal(
                "missing-field", f"store_conf needs '{required}'", store.place, layer=name
            )

    feed = Section(
        layer.place, name=name, label_name=label_name, format=store_format, shuffle=False
    )
    store.into(feed, source="path", shape="shape", labelled="has_label", random_skip="random_skip")
    # Several sizes are one for each worker. Before 0.3, none meant 1.
    feed.put("batch", sum(store["batchsize"] or [1]), store.at("batchsize"))
    for key in ("mean", "std"):
        store.into(feed, **{key: f"{key}_file" if store[f"{key}_file"] else f"{key}_value"})
    if store_format == "csv" and store["separator"] != ",":
        store.into(feed, separators="separator")
    return feed
