"""A network cut at named layers, so that one pass gives the output of each."""

from collections.abc import Collection

from torch import Tensor, nn

from plainnet.errors import PlainnetError, check_choice
from plainnet.nets.layers import pooled_stages
from plainnet.nets.network import Network
from plainnet.nets.pooling import StagePool


class _Clone(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.clone()


class Taps(nn.Module):
    """Shares the layers of `net` up to the last one named, and holds none of the later ones.

    With `after`, its input is that layer's output. No stage that a pooled head reads may end before it.
    The layers in `without` are passed over.
    """

    def __init__(
        self, net: Network, names: Collection[str], after: str | None = None, without: Collection[str] = ()
    ) -> None:
        super().__init__()
        known = list(net.layers(nn.Module))
        if not names:
            raise PlainnetError(f"Name at least one layer. Choose from: {', '.join(known)}.")
        for name in names:
            check_choice("layer", name, known)
        self.names = [name for name in known if name in names]
        self.after = after
        layers = net.named_layers()[known.index(after) + 1 if after else 0 : known.index(self.names[-1]) + 1]
        pools = [name for name, _, layer in layers if isinstance(layer, StagePool)]
        self.stages = pooled_stages(net.describe()) if pools else []
        self.stretches = nn.ModuleDict()
        """The layers that lead to each named one, or stage, from the one before."""
        stretch: list[nn.Module] = []
        for name, path, layer in layers:
            if name not in without:
                stretch += [nn.Flatten(), layer] if path.startswith("classifier") else [layer]
            if name in (*names, *self.stages, *pools):
                may_overwrite = any(getattr(each, "inplace", False) for each in stretch)
                together = layer if name in pools else nn.Sequential(*[_Clone()] * may_overwrite, *stretch)
                self.stretches[f"to_{name}"] = together
                stretch = []

    def forward(self, x: Tensor, leaf: str | None = None) -> dict[str, Tensor]:
        """Normalised images (batch, channels, height, width) to each named layer's output.

        The output of the layer `leaf` is made to require a gradient.
        """
        outputs = {self.after or "": x}
        for key, stretch in self.stretches.items():
            name = key.removeprefix("to_")
            x = stretch(*(outputs[stage] for stage in self.stages)) if isinstance(stretch, StagePool) else stretch(x)
            outputs[name] = x.requires_grad_() if name == leaf else x
        return {name: outputs[name] for name in self.names}


class Output(Taps):
    """The output of one layer."""

    def __init__(self, net: Network, name: str, after: str | None = None, without: Collection[str] = ()) -> None:
        super().__init__(net, [name], after, without)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[self.names[0]]
