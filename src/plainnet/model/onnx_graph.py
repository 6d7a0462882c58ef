"""A network in ONNX's operators. PyTorch's exporter would fix the image size at the adaptive pool, and unroll LRN."""

from itertools import chain
from typing import Any

import numpy as np
import onnx
from onnx import helper
from torch import Tensor

from plainnet.data.preprocessing import LUMA
from plainnet.model.model import Model
from plainnet.nets.layers import Layer, input_channels, pooled_stages
from plainnet.nets.pooling import SHORTEST, SOFTENING
from plainnet.outputs import MAKER

_OPSET = 17
_IR_VERSION = 8
_FLOAT = onnx.TensorProto.FLOAT
_LENGTH_DELIMITED = 2
Pieces = list[bytes | memoryview]


def to_onnx(model: Model, metadata: dict[str, str]) -> Pieces:
    """The file's content. Each layer's output has the layer's name."""
    images = helper.make_tensor_value_info("images", _FLOAT, ["batch", 3, "height", "width"])
    logits = helper.make_tensor_value_info("logits", _FLOAT, ["batch", len(model.classes)])
    heading = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=[{"version": _OPSET}], producer_name=MAKER)
    helper.set_model_props(heading, metadata)
    graph = _Graph(helper.make_graph([], model.architecture, [images], [logits]))
    mean, std = np.array([model.preprocessing.mean, model.preprocessing.std], np.float32)[..., None, None]
    x = graph.add("Div", graph.add("Sub", "images", mean), std)
    if input_channels(layers := model.net.describe()) == 1:
        x = graph.add("Conv", x, np.array(LUMA, np.float32).reshape(1, 3, 1, 1))
    first_dense = next(layer for layer in layers if layer.path.startswith("classifier"))
    outputs: dict[str, str] = {}
    for layer in layers:
        x = graph.add("Flatten", x) if layer is first_dense else x
        if layer.kind == "stages":
            _add_stage_pool(graph, [outputs[name] for name in pooled_stages(layers)], layer.arguments["grid"])
            x = graph.rename_last(layer.name)
        elif layer.kind not in ("dropout", "identity"):
            _add_layer(graph, layer, model.net.get_submodule(layer.path), x)
            x = graph.rename_last(layer.name)
        outputs[layer.name] = x
    graph.rename_last("logits")
    return _with_field(heading, "graph", graph.pieces())


def _with_field(message: Any, name: str, content: Pieces) -> Pieces:
    """`message`, encoded with one more field. Protobuf itself would copy the weights three times."""
    size = sum(map(len, content))
    varint = []
    while size > 127:
        size, low = divmod(size, 128)
        varint.append(128 + low)
    tag = 8 * message.DESCRIPTOR.fields_by_name[name].number + _LENGTH_DELIMITED
    return [message.SerializeToString(), bytes([tag, *varint, size]), *content]


class _Graph:
    def __init__(self, proto: onnx.GraphProto) -> None:
        self.proto = proto
        self.constants: list[Pieces] = []

    def pieces(self) -> Pieces:
        constants = (_with_field(onnx.GraphProto(), "initializer", constant) for constant in self.constants)
        return [self.proto.SerializeToString(), *chain(*constants)]

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs are the names of earlier outputs, or constants. Returns the new output's name."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.proto.node.append(helper.make_node(operator, names, [output := f"x{len(self.proto.node)}"], **attributes))
        return output

    def rename_last(self, name: str) -> str:
        self.proto.node[-1].output[0] = name
        return name

    def _constant(self, value: Any) -> str:
        array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        name = f"c{len(self.constants)}"
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=kind)
        self.constants.append(_with_field(tensor, "raw_data", [array.ravel().data.cast("B")]))
        return name


def _add_layer(graph: _Graph, layer: Layer, module: Any, x: str) -> str:
    given = layer.arguments
    _, stride, padding = layer.window()
    window = {"kernel_shape": [given.get("kernel_size")] * 2, "strides": [stride] * 2, "pads": [padding] * 4}
    tensors = [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]  # in ONNX's order
    match layer.type:
        case "Conv2d":
            return graph.add("Conv", x, *tensors, group=given["groups"], dilations=[given["dilation"]] * 2, **window)
        case "Linear":
            return graph.add("Gemm", x, *tensors, transB=1)
        case "BatchNorm1d" | "BatchNorm2d":
            return graph.add("BatchNormalization", x, *tensors, epsilon=float(given["eps"]))
        case "LocalResponseNorm":
            constants = {"alpha": float(given["alpha"]), "beta": float(given["beta"]), "bias": float(given["k"])}
            return graph.add("LRN", x, size=given["size"], **constants)
        case "MaxPool2d":
            return graph.add("MaxPool", x, ceil_mode=int(given["ceil_mode"]), **window)
        case "AvgPool2d":
            return graph.add(
                "AveragePool", x, **window, **{key: int(given[key]) for key in ("ceil_mode", "count_include_pad")}
            )
        case "AdaptiveAvgPool2d" if given["output_size"] == 1:
            return graph.add("GlobalAveragePool", x)
        case "AdaptiveAvgPool2d":
            return _adaptive_average(graph, x, given["output_size"])
        case "LeakyReLU":
            return graph.add("LeakyRelu", x, alpha=float(given["negative_slope"]))
    return graph.add(layer.type.capitalize(), x)


def _add_stage_pool(graph: _Graph, maps: list[str], grid: int) -> str:
    blocks = [graph.add(operator, x) for x in maps for operator in ("GlobalAveragePool", "GlobalMaxPool")]
    units = []
    for pooled in (*blocks, _adaptive_average(graph, maps[-1], grid)):
        block = graph.add("Flatten", pooled)
        softened = graph.add("Add", graph.add("Abs", block), np.float32(SOFTENING))
        root = graph.add("Div", block, graph.add("Sqrt", softened))
        length = graph.add("Max", graph.add("ReduceL2", root, axes=[1]), np.float32(SHORTEST))
        units.append(graph.add("Div", root, length))
    return graph.add("Concat", *units, axis=1)


def _adaptive_average(graph: _Graph, x: str, side: int) -> str:
    down, across = (_averages(graph, x, axis, side) for axis in (2, 3))
    return graph.add("MatMul", graph.add("MatMul", down, x), graph.add("Transpose", across))


def _averages(graph: _Graph, x: str, axis: int, side: int) -> str:
    """(side, length): row i averages the places p that overlap the i-th of `side` equal parts of the axis."""
    length = graph.add("Gather", graph.add("Shape", x), axis)
    # Both in units of 1 / side of a place
    starts = graph.add("Mul", graph.add("Range", 0, length, 1), side)
    part_starts = graph.add("Mul", np.arange(side)[:, None], length)
    ends_after_start = graph.add("Greater", graph.add("Add", starts, side), part_starts)
    starts_before_end = graph.add("Less", starts, graph.add("Add", part_starts, length))
    inside = graph.add("Cast", graph.add("And", ends_after_start, starts_before_end), to=_FLOAT)
    return graph.add("Div", inside, graph.add("ReduceSum", inside, [1]))
