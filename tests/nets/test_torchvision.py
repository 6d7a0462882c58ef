import pytest
import torch
from float64_reference import relative_error

import plainnet
from plainnet.nets.architectures import WITH_PUBLIC_WEIGHTS

torchvision = pytest.importorskip("torchvision", reason="torchvision is not installed")


@pytest.mark.parametrize("name", WITH_PUBLIC_WEIGHTS)
@torch.no_grad()
def test_torchvisions_weights_give_its_logits(name):
    theirs = torchvision.models.get_model(name).eval()
    with torch.device("meta"):
        net = plainnet.build(name).eval()
    x = torch.randn(1, 3, 224, 160)
    net.load_state_dict(theirs.state_dict(), strict=True, assign=True)
    torch.save(theirs.state_dict(), "theirs.pth")
    model = plainnet.load("theirs.pth")
    assert model.architecture == name
    for ours in (net, plainnet.accelerate(model.net)):
        assert relative_error(ours(x), theirs(x)) < 1e-5
