"""What each command would be with torchvision's VGG16, as it is usually written: NAME WEIGHTS [ARGUMENT ...]."""

import sys

import numpy as np
import torch
import torchvision
from PIL import Image

PREPARE = torchvision.models.VGG16_Weights.DEFAULT.transforms()


def batches(folder: str) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(folder, PREPARE), batch_size=32, num_workers=2)


def one(photo: str) -> torch.Tensor:
    return PREPARE(Image.open(photo).convert("RGB"))[None]


@torch.inference_mode()
def predict_photo(net: torch.nn.Module, photo: str) -> None:
    print(net(one(photo)).softmax(1).topk(5))


@torch.inference_mode()
def predict_folder(net: torch.nn.Module, folder: str, layout: str = "usual") -> None:
    memory_format = torch.contiguous_format if layout == "usual" else torch.channels_last
    net.to(memory_format=memory_format)
    for batch, _ in batches(folder):
        print(net(batch.to(memory_format=memory_format)).softmax(1).topk(5).indices.tolist())


@torch.inference_mode()
def evaluate(net: torch.nn.Module, folder: str) -> None:
    print(torch.cat([net(batch).argmax(1) == labels for batch, labels in batches(folder)]).float().mean())


@torch.inference_mode()
def features(net: torch.nn.Module, photo: str, out: str) -> None:
    np.save(out, net.features[:30](one(photo)).numpy())


def explain(net: torch.nn.Module, photo: str, out: str) -> None:
    from matplotlib import colormaps

    maps = net.requires_grad_(False).features[:30](one(photo)).requires_grad_()
    net.classifier(net.features[30](maps).flatten(1)).max().backward()
    heat = (maps.grad.mean((2, 3), keepdim=True) * maps).sum(1).relu()[0].detach()
    Image.fromarray(colormaps["inferno"](heat / heat.max(), bytes=True)).resize((224, 224)).save(out)


def export(net: torch.nn.Module, out: str) -> None:
    """With the check that PyTorch's tutorial ends on."""
    import onnxruntime

    x = torch.rand(1, 3, 224, 224)
    torch.onnx.export(net, (x,), out, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False)
    (logits,) = onnxruntime.InferenceSession(out).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(logits, net(x).detach(), atol=1e-3)


def summary(net: torch.nn.Module) -> None:
    print(net, sum(parameter.numel() for parameter in net.parameters()))


if __name__ == "__main__":
    vgg16 = torchvision.models.vgg16()
    vgg16.load_state_dict(torch.load(sys.argv[2]))
    globals()[sys.argv[1]](vgg16.eval(), *sys.argv[3:])
