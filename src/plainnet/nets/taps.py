"""A network cut at named layers, so that one pass gives the output of each."""

from collections.abc import Iterable

from torch import Tensor, nn

from plainnet.errors import PlainnetError, check_choice
from plainnet.nets.builder import Network


class Taps(nn.Module):
    """Shares the layers of `net` up to the last one named, and holds none of the later ones."""

    def __init__(self, net: Network, names: Iterable[str]) -> None:
        super().__init__()
        wanted = set(names)
        for name in sorted(wanted):
            check_choice("layer", name, net.layer_paths)
        if not wanted:
            raise PlainnetError(f"Name at least one layer. Choose from: {', '.join(net.layer_paths)}.")
        self.stretches = nn.ModuleDict()
        """The layers that lead to each named one from the one before, in the network's order."""
        layers: list[nn.Module] = []
        for name in net.layer_paths:
            layers.append(net.layer(name))
            if name in wanted:
                self.stretches[f"to_{name}"], layers = nn.Sequential(*layers), []
            if name == "avgpool":
                layers.append(nn.Flatten())

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Normalised images (batch, 3, height, width) to each named layer's output."""
        outputs = {}
        for name, stretch in self.stretches.items():
            x = outputs[name.removeprefix("to_")] = stretch(x)
        return outputs
