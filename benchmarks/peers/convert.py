"""Write one network in each peer's format, with its input and its float64 output. Run in the peers' environment."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from runners import import_openvino

import plainnet
from plainnet.model.infer import expand

ACTIVE_SHARE = 0.2  # of the dense layers' inputs, as in the trained VGG16


def sparse_alexnet(images: torch.Tensor) -> torch.nn.Module:
    """Random weights, with biases lowered until the dense layers' inputs are as sparse as a trained network's."""
    torch.manual_seed(0)
    net = plainnet.build("alexnet").eval()
    for layer, end in (("conv5", "pool5"), ("fc6", "relu6"), ("fc7", "relu7")):
        outputs = []
        with net.layer(end).register_forward_hook(lambda _, __, y, outputs=outputs: outputs.append(y)):
            net(images[:8])
        net.layer(layer).bias -= outputs[0].quantile(1 - ACTIVE_SHARE)
    return net


@torch.no_grad()
def main(name: str, photos: str, folder: Path) -> None:
    vgg16 = plainnet.load("vgg16")
    sources = [image.source for image in expand(photos)]
    images = vgg16.inputs(vgg16.preprocessing.pixels((sources * 96)[:96])).contiguous()
    net = vgg16.net if name == "vgg16" else sparse_alexnet(images)
    np.save(folder / "images.npy", images[:64].numpy())
    torch.save(net.state_dict(), folder / "weights.pt")

    axes = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}, "y": {0: "batch"}}}
    plain = torch.nn.Sequential(net.features, torch.nn.Flatten(), net.classifier).eval()  # avgpool does nothing at 224
    torch.onnx.export(plain, (images[:1],), folder / "net.onnx", dynamo=False, **axes)
    import _tools  # MNN's converter, without the wrapper that reports each use to its makers
    import pnnx

    subprocess.run([pnnx.EXEC_PATH, "net.onnx", "inputshape=[1,3,224,224]", "fp16=0"], cwd=folder, check=True)
    _tools.mnnconvert(
        ["", "-f", "ONNX", "--modelFile", str(folder / "net.onnx"), "--MNNModel", str(folder / "net.mnn")]
    )
    if name == "vgg16":
        openvino = import_openvino()
        import nncf

        calibration = nncf.Dataset(list(images[64:, None].numpy()))
        quantised = nncf.quantize(openvino.Core().read_model(folder / "net.onnx"), calibration, subset_size=32)
        openvino.save_model(quantised, folder / "int8.xml")
    np.save(folder / "expected.npy", net.double()(images[:4].double()).numpy())


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
