"""A network cut at named layers, so that one pass gives the output of each."""

from collections.abc import Collection

from torch import Tensor, nn

from plainnet.errors import PlainnetError, check_choice
from plainnet.nets.network import Network


class _Clone(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.clone()


class Taps(nn.Module):
    """Shares the layers of `net` up to the last one named, and holds none of the later ones."""

    def __init__(self, net: Network, names: Collection[str]) -> None:
        super().__init__()
        known = net.layers(nn.Module)
        if not names:
            raise PlainnetError(f"Name at least one layer. Choose from: {', '.join(known)}.")
        for name in names:
            check_choice("layer", name, known)
        self.stretches = nn.ModuleDict()
        """The layers that lead to each named one from the one before, in the network's order."""
        stretch: list[nn.Module] = []
        for name, path, layer in net.named_layers():
            stretch += [nn.Flatten(), layer] if path.startswith("classifier") else [layer]
            if name in names:
                may_overwrite = any(getattr(each, "inplace", False) for each in stretch)
                self.stretches[f"to_{name}"] = nn.Sequential(*[_Clone()] * may_overwrite, *stretch)
                stretch = []

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """Normalised images (batch, channels, height, width) to each named layer's output."""
        outputs = {}
        for name, stretch in self.stretches.items():
            x = outputs[name.removeprefix("to_")] = stretch(x)
        return outputs
