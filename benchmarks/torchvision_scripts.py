"""What each command would be with torchvision's VGG16, as it is usually written: NAME WEIGHTS [ARGUMENT ...]."""

import copy
import sys
from collections.abc import Iterable
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torchvision
from PIL import Image
from torch.nn import functional as F
from torchvision import transforms

PREPARE = torchvision.models.VGG16_Weights.DEFAULT.transforms()


def load(weights: str) -> torch.nn.Module:
    """As `vgg16(weights=...)` does once the file is there."""
    net = torchvision.models.vgg16()
    net.load_state_dict(torch.load(weights))
    return net.eval()


def batches(path: str) -> Iterable:
    """Of one photo or of class folders."""
    if Path(path).is_file():
        return [(PREPARE(Image.open(path).convert("RGB"))[None], None)]
    return torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(path, PREPARE), batch_size=32, num_workers=2)


@torch.inference_mode()
def predict(net: torch.nn.Module, path: str) -> list:
    return [net(batch).softmax(1).topk(5) for batch, _ in batches(path)]


def predict_channels_last(net: torch.nn.Module, path: str) -> list:
    return predict(net.to(memory_format=torch.channels_last), path)


@torch.inference_mode()
def evaluate(net: torch.nn.Module, folder: str) -> torch.Tensor:
    return torch.cat([net(batch).argmax(1) == labels for batch, labels in batches(folder)]).float().mean()


@torch.inference_mode()
def features(net: torch.nn.Module, path: str) -> np.ndarray:
    return torch.cat([net.features[:30](batch) for batch, _ in batches(path)]).numpy()


def save_features(net: torch.nn.Module, path: str, out: str) -> None:
    np.save(out, features(net, path))


def explain(net: torch.nn.Module, photo: str, out: str) -> None:
    from matplotlib import colormaps

    ((image, _),) = batches(photo)
    maps = net.requires_grad_(False).features[:30](image).requires_grad_()
    net.classifier(net.features[30](maps).flatten(1)).max().backward()
    heat = (maps.grad.mean((2, 3), keepdim=True) * maps).sum(1).relu()[0].detach()
    Image.fromarray(colormaps["inferno"](heat / heat.max(), bytes=True)).resize((224, 224)).save(out)


@torch.inference_mode()
def distance(net: torch.nn.Module, ours: str, theirs: str, linear_layers: str) -> float:
    """Pair by pair, as the authors' own script goes."""
    import lpips

    with patch.object(torchvision.models, "vgg16", lambda **_: net):
        metric = lpips.LPIPS(net="vgg", pretrained=False)
    metric.load_state_dict(torch.load(linear_layers, "cpu", weights_only=False), strict=False)
    pairs = [(file, Path(theirs, file.name)) for file in Path(ours).iterdir()]
    return np.mean([metric(*(lpips.im2tensor(np.array(Image.open(file))) for file in pair)).item() for pair in pairs])


def export(net: torch.nn.Module, out: str) -> None:
    """With the check that PyTorch's tutorial ends on."""
    import onnxruntime

    x = torch.rand(1, 3, 224, 224)
    torch.onnx.export(net, (x,), out, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False)
    (logits,) = onnxruntime.InferenceSession(out).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(logits, net(x).detach(), atol=1e-3)


def summary(net: torch.nn.Module) -> None:
    print(net, sum(parameter.numel() for parameter in net.parameters()))


def train(net: torch.nn.Module, folder: str, out: str, epochs: str) -> torch.Tensor:
    """The layers and the splits that `plainnet train` has. It fits no head beforehand and draws no report."""
    normalise = transforms.Normalize(PREPARE.mean, PREPARE.std)
    augment = transforms.Compose([transforms.RandomResizedCrop(224), transforms.ToTensor(), normalise])
    augmented, plain = (torchvision.datasets.ImageFolder(folder, steps) for steps in (augment, PREPARE))
    training, validation, test = (part.indices for part in torch.utils.data.random_split(plain, (0.72, 0.08, 0.2)))

    def loader(data: torch.utils.data.Dataset, rows: list[int]) -> Iterable:
        return torch.utils.data.DataLoader(torch.utils.data.Subset(data, rows), 16, shuffle=True, num_workers=2)

    @torch.no_grad()
    def accuracy(rows: list[int]) -> torch.Tensor:
        return torch.cat([net.eval()(x).argmax(1) == labels for x, labels in loader(plain, rows)]).float().mean()

    net.requires_grad_(False).features[17:].requires_grad_(True)
    net.classifier[6] = torch.nn.Linear(4096, len(plain.classes))
    optimiser = torch.optim.SGD([weight for weight in net.parameters() if weight.requires_grad], 1e-3, 0.9)
    for _ in range(int(epochs)):
        for x, labels in loader(augmented, training):
            optimiser.zero_grad()
            F.cross_entropy(net.train()(x), labels).backward()
            optimiser.step()
        accuracy(validation)
        torch.save(net.state_dict(), out)
    return accuracy(test)


def compare(net: torch.nn.Module, *arguments: str) -> list[torch.Tensor]:
    return [train(copy.deepcopy(net), *arguments) for _ in range(2)]


if __name__ == "__main__":
    print(globals()[sys.argv[1]](load(sys.argv[2]), *sys.argv[3:]))
