"""Read a VGG's weights from Keras's .h5, as a state dict under the paper's names that takes blue, green and red."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plainnet.errors import PlainnetError
from plainnet.model.pytorch_files import Contents

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_LAYER = re.compile(r"(?:^|/)(block([1-5])_conv([1-4])|fc1|fc2|predictions)/")
_HEAD = {"fc1": "fc6", "fc2": "fc7", "predictions": "fc8"}
_LAST_SIDE = 7


def read_keras_file(path: Path) -> Contents:
    """A head of other layers than the paper's cannot be told from their weights, so it is left out."""
    if not find_spec("h5py"):
        raise PlainnetError(
            f"{path} is an HDF5 file. Reading Keras's weights needs one more package: pip install h5py."
        )
    try:
        layers, has_others = _read_layers(path)
    except PlainnetError:
        raise
    except Exception as error:  # h5py raises several types for damage
        raise PlainnetError(f"{path} is cut off or damaged. Use another copy.") from error
    convs = sorted(name for name in layers if name.startswith("block"))
    if not convs or any(layers[name].keys() != {"weight", "bias"} for name in layers):
        raise PlainnetError(f"{path} holds no VGG under Keras's names, which begin with block1_conv1.")
    if any(layers[name]["weight"].shape[:2] != (3, 3) or layers[name]["weight"].ndim != 4 for name in convs):
        raise PlainnetError(f"{path} is in Theano's order. Give the file for TensorFlow's.")
    tensors = {}
    for name in convs:
        key = name.replace("_conv", "_").replace("block", "conv")
        tensors[f"{key}.weight"] = layers[name]["weight"].permute(3, 2, 0, 1).contiguous()
        tensors[f"{key}.bias"] = layers[name]["bias"]
    last_map = _LAST_SIDE, _LAST_SIDE, len(layers[convs[-1]]["bias"])
    has_head = all(name in layers and layers[name]["weight"].ndim == 2 for name in _HEAD)
    if has_head and not has_others and len(layers["fc1"]["weight"]) == np.prod(last_map):
        for name, key in _HEAD.items():
            weight = layers[name]["weight"].T
            if name == "fc1":  # Keras flattens height, width, channel
                weight = weight.unflatten(1, last_map).permute(0, 3, 1, 2).flatten(1)
            tensors |= {f"{key}.weight": weight.contiguous(), f"{key}.bias": layers[name]["bias"]}
    return Contents(tensors, {"bgr": True})


def _read_layers(path: Path) -> tuple[dict[str, dict[str, Tensor]], bool]:
    """With whether there are weights of other layers."""
    import h5py

    found: dict[str, Any] = {}
    with path.open("rb") as opened, h5py.File(opened, "r") as file:
        file.visititems(lambda name, item: found.update({name: item}) if isinstance(item, h5py.Dataset) else None)
        found = {name: item for name, item in found.items() if not name.startswith("optimizer")}
        if file.attrs.get("backend") in ("theano", b"theano"):
            raise PlainnetError(f"{path} is in Theano's order. Give the file for TensorFlow's.")
        # Such data sets would be read from other files, or by a plug-in.
        is_elsewhere = any(
            item.external or item.is_virtual or item.id.get_create_plist().get_nfilters() for item in found.values()
        )
        if is_elsewhere or sum(item.nbytes for item in found.values()) > path.stat().st_size:
            raise PlainnetError(f"{path} does not hold its weights plainly, as Keras writes them.")
        layers: dict[str, dict[str, Tensor]] = {}
        for name, item in found.items():
            if layer := _LAYER.search(f"{name}/{item.parent.attrs.get('name')}/"):  # Keras 3 numbers its groups
                part = "bias" if item.ndim == 1 else "weight"
                layers.setdefault(layer[1], {})[part] = torch.from_numpy(np.asarray(item, np.float32))
        return layers, len(found) > sum(map(len, layers.values()))
