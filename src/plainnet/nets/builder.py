"""From an architecture's table to a plain `torch.nn.Module`."""

from torch import Tensor, nn

from plainnet.errors import PlainnetError
from plainnet.nets.architectures import Architecture, find_architecture


class Network(nn.Module):
    """Convolutional `features`, then a `classifier` on the flattened map."""

    def __init__(self, architecture: Architecture, classes: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels, side = 3, architecture.input_size
        for stage in architecture.stages:
            for conv in stage.convs:
                layers.append(nn.Conv2d(channels, conv.filters, conv.kernel, conv.stride, conv.padding))
                if architecture.batch_norm:
                    layers.append(nn.BatchNorm2d(conv.filters))
                layers.append(nn.ReLU())  # not in place, so a hook on the layer before keeps its values
                channels, side = conv.filters, _side_after(side, conv.kernel, conv.stride, conv.padding)
            layers.append(nn.MaxPool2d(stage.pool.kernel, stage.pool.stride))
            side = _side_after(side, stage.pool.kernel, stage.pool.stride)
        self.features = nn.Sequential(*layers)
        self.classifier = nn.Linear(channels * side * side, classes)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images (batch, 3, height, width) to logits (batch, classes)."""
        return self.classifier(self.features(images).flatten(1))


def _side_after(side: int, kernel: int, stride: int, padding: int = 0) -> int:
    return (side + 2 * padding - kernel) // stride + 1


def build(name: str, classes: int = 10) -> Network:
    """The architecture `name` with PyTorch's default initialisation, such as `build("vgg16_cifar", classes=10)`."""
    if classes < 1:
        raise PlainnetError(f"A network needs at least one class, not {classes}.")
    return Network(find_architecture(name), classes)
