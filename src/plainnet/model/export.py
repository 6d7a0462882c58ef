"""Write a model as an ONNX graph, and keep the file only if ONNX Runtime agrees with PyTorch on it."""

import json
import os
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.nn import functional as F

from plainnet.arguments import type_checked
from plainnet.errors import PlainnetError
from plainnet.files import replacing, utf8_name
from plainnet.model.loading import AnyModel, as_model
from plainnet.model.model import Model
from plainnet.options import Runtime
from plainnet.outputs import output_path

_MOST_BYTES = 2**31 - 1  # of a protocol buffer
_LARGEST_ERROR = 1e-3


@type_checked()
def export(model: AnyModel, path: str | os.PathLike[str]) -> float:
    """The graph takes float32 RGB in 0..1, (batch, 3, height, width), and gives logits. Returns their error."""
    target = output_path(path, ".onnx", "The exported file's name")
    if not all(map(find_spec, ("onnx", "onnxruntime"))):
        raise PlainnetError("Exporting needs two more packages: pip install onnx onnxruntime.")
    from plainnet.model.onnx_graph import to_onnx

    model = as_model(model)
    model = replace(model, net=model.described()[0].to("cpu", torch.float32))  # MPS cannot pool the check's sizes
    pieces = to_onnx(model, _metadata(model))
    if sum(map(len, pieces)) > _MOST_BYTES:
        raise PlainnetError("The model has more than the 2 GiB that an ONNX file can hold. Train a smaller one.")
    with replacing(target) as partial:
        with partial.open("wb") as file:
            file.writelines(pieces)
        error = _disagreement(model, partial)
        if not error <= _LARGEST_ERROR:
            raise PlainnetError(f"ONNX Runtime's logits are off by {error:.1e} of their size, so {target} is not kept.")
    return error


def _metadata(model: Model) -> dict[str, str]:
    preprocessing = model.preprocessing
    resize = {"fit": preprocessing.fit, "size": preprocessing.size, "short_side": preprocessing.test_scale}
    facts = {
        "task": model.task.name,
        "classes": model.classes,
        "wnids": model.wnids,
        "resize": resize | {"filter": "bilinear", "levels": preprocessing.levels, "channels": preprocessing.channels},
        "architecture": model.architecture,
        "plainnet": version("plainnet"),
    }
    return {name: json.dumps(value) for name, value in facts.items() if value is not None}


def _disagreement(model: Model, file: Path) -> float:
    """On smooth random images: two at the model's own size, and one of another shape."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    size = model.preprocessing.size
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.disable_prepacking", "1")  # it would take longer than the check
    with utf8_name(file) as name:
        session = onnxruntime.InferenceSession(name, options, providers=["CPUExecutionProvider"])
    random = torch.Generator().manual_seed(0)
    errors = []
    takes_any_size = any(layer.kind in ("average", "stages") for layer in model.net.describe())
    for count, shape in ((2, (size, size)), (1, (size + 3, size + 37) if takes_any_size else (size, size))):
        images = F.interpolate(torch.rand(count, 3, 8, 8, generator=random), shape, mode="bilinear")
        with model.inference(Runtime()):
            expected = model.checked(model.net(model.inputs(255 * images.permute(0, 2, 3, 1))))
        found = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
        errors.append((found - expected).norm() / expected.norm().clamp(min=1e-6))
    return float(torch.stack(errors).max())
