"""Bring the records of format 1 to format 2, as they are read. Files on the disk are left alone."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from plainnet.nets.layers import unroll
from plainnet.nets.options import Options, vary

Fields = dict[str, Any]
_OPTIMISERS: dict[str, Fields] = {
    "clipped_sgd": {"optimiser": "sgd", "clip_norm": 2.0, "head_rate_share": 16.0},
    "none": {"optimiser": "adam", "descends": False},
}


def _model(old: Fields) -> Fields:
    options = old.get("options", {})
    layers = unroll(vary(old["architecture"], Options.from_keywords(options)), len(old["classes"]))
    if provenance := old.get("provenance"):
        provenance["split"] = {"train": provenance["training_images"], "validation": provenance["validation_images"]}
    return old | {"options": options, "layers": list(map(asdict, layers))}


def _settings(old: Fields) -> Fields:
    kept = ("weights", "seed", "images_per_pass", "device", "precision", "threads", "processes")
    config = {name: old[name] for name in kept if name in old} | old["options"]
    config |= {"arch": old["architecture"], "recipe": old["recipe_name"], "task": "classes"}
    recipe = old["recipe"] | _OPTIMISERS.get(old["recipe"]["optimiser"], {})
    return old | {"config": config, "recipe": recipe | {"copied_convs": 4 if config["recipe"] == "paper" else None}}


def _progress(old: Fields) -> Fields:
    history = [
        row | {"train_metric": row["train_top1"], "validation_metric": row["validation_top1"]} for row in old["history"]
    ]
    partway = old.get("partway", {})
    return {"history": history, "partway": partway | {"metric": partway.get("hits", 0.0)}}


FROM_FORMAT_1: dict[str, Callable[[Fields], Fields]] = {
    "Description": _model,
    "Settings": _settings,
    "Progress": _progress,
}
"""By the name of the record's class. Other records have not changed."""
