"""A network in ONNX's operators. PyTorch's exporter would fix the image size at the adaptive pool, and unroll LRN."""

from itertools import chain
from typing import Any

import numpy as np
import onnx
from onnx import helper
from torch import Tensor, nn

from plainnet.errors import PlainnetError
from plainnet.model.model import Model
from plainnet.outputs import MAKER

_OPSET, _IR_VERSION = 17, 8
_ACTIVATIONS = {nn.ReLU: "Relu", nn.Tanh: "Tanh", nn.Sigmoid: "Sigmoid"}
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
    for name in model.net.layer_paths:
        x = graph.rename_last(name) if _add_layer(graph, model.net.layer(name), x) != x else x
    graph.rename_last("logits")
    return _with_field(heading, "graph", graph.pieces())


def _with_field(message: Any, name: str, content: Pieces) -> Pieces:
    """`message`, encoded with one more field. Protobuf itself would copy the weights three times."""
    size, varint = sum(map(len, content)), []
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
        name, kind = f"c{len(self.constants)}", helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=kind)
        self.constants.append(_with_field(tensor, "raw_data", [array.ravel().data.cast("B")]))
        return name


def _add_layer(graph: _Graph, layer: Any, x: str) -> str:
    match layer:
        case nn.Conv2d():
            window = {"strides": layer.stride, "pads": layer.padding * 2, "group": layer.groups}
            return graph.add("Conv", x, layer.weight, layer.bias, kernel_shape=layer.kernel_size, **window)
        case nn.BatchNorm2d():
            tensors = layer.weight, layer.bias, layer.running_mean, layer.running_var
            return graph.add("BatchNormalization", x, *tensors, epsilon=layer.eps)
        case nn.LocalResponseNorm():
            return graph.add("LRN", x, size=layer.size, alpha=layer.alpha, beta=layer.beta, bias=layer.k)
        case nn.MaxPool2d():
            sides = {"kernel_shape": [layer.kernel_size] * 2, "strides": [layer.stride] * 2}
            return graph.add("MaxPool", x, pads=[layer.padding] * 4, **sides)
        case nn.AdaptiveAvgPool2d(output_size=1):
            return graph.add("Flatten", graph.add("GlobalAveragePool", x))
        case nn.AdaptiveAvgPool2d(output_size=int(side)):
            down, across = (_averages(graph, x, axis, side) for axis in (2, 3))
            return graph.add(
                "Flatten", graph.add("MatMul", graph.add("MatMul", down, x), graph.add("Transpose", across))
            )
        case nn.Linear():
            return graph.add("Gemm", x, layer.weight, layer.bias, transB=1)
        case nn.Dropout():
            return x
    if type(layer) not in _ACTIVATIONS:
        raise PlainnetError(f"The network has been given a {type(layer).__name__}, which export does not know.")
    return graph.add(_ACTIVATIONS[type(layer)], x)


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
