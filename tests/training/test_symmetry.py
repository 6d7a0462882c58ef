import json

import pytest
import torch
from torch.nn import functional as F

import plainnet
from plainnet.training.init import initialise
from plainnet.training.symmetry import Twins


def symmetric_network(name, channels=3, **options):
    net = plainnet.build(name, **options)
    images = F.avg_pool2d(torch.randn(20, channels, 33, 33), 2, 1) * 4
    initialise(net, "whitened", images.expand(-1, 3, -1, -1), symmetric=True)
    return net


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vgg11_cifar", {}),
        ("vgg11_cifar", {"channels": 1}),
        ("vgg13_cifar", {"width": 0.25, "kernel": 5}),
        ("vgg16_cifar", {"width": 0.125, "size": 64, "activation": "tanh"}),
    ],
    ids=str,
)
def test_shared_gradients_are_those_of_the_batch_and_its_mirror_image(name, options):
    net = symmetric_network(name, **options).double().eval()  # batch statistics would differ between the two
    x = torch.randn(2, 3, *[options.get("size", 32)] * 2).double()
    labels = torch.tensor([1, 2])
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    torch.testing.assert_close(net(x), net(x.flip(3)))
    both = torch.autograd.grad(F.cross_entropy(net(torch.cat([x, x.flip(3)])), labels.repeat(2)), trained)
    F.cross_entropy(net(x), labels).backward()
    Twins(net).share_gradients()
    torch.testing.assert_close([parameter.grad for parameter in trained], list(both))


def test_a_mirrored_run_gives_a_plain_network_that_answers_both_sides_alike(photos):
    x = torch.randn(4, 3, 32, 32)
    gaps = {}
    for symmetric in (None, False):
        model = plainnet.train(photos, epochs=2, width=0.25, mirror=True, symmetric=symmetric, quiet=True)
        plain = plainnet.build("vgg11_cifar", 3, width=0.25).eval()
        plain.load_state_dict(model.net.state_dict())
        gaps[symmetric] = (plain(x) - plain(x.flip(3))).norm() / plain(x).norm()
        assert model.result.top1 == 1
    assert gaps[None] < 1e-5 < 1e-3 < gaps[False]


def test_data_that_is_not_mirrored_gets_no_symmetry_and_keeps_its_colours(trained):
    recipe = json.loads((trained.run / "settings.json").read_text())["recipe"]
    assert not any((recipe["symmetric"], recipe["augmentation"]["colour_jitter"], recipe["augmentation"]["cutout"]))


@pytest.mark.parametrize(
    "conflict",
    [{"mirror": False}, {"size": 40}, {"lrn": True}, {"pooling": "overlapping"}, {"recipe": "classic"}],
    ids=str,
)
def test_symmetry_is_refused_where_it_cannot_hold(photos, conflict):
    with pytest.raises(plainnet.PlainnetError, match="--symmetric"):
        plainnet.train(photos, symmetric=True, **conflict)
