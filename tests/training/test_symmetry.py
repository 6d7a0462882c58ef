import json

import pytest
import torch
from torch.nn import functional as F

import plainnet
from plainnet.training.init import initialise
from plainnet.training.muon import orthogonalise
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
    (twins := Twins(net)).share_gradients()
    for parameter, expected in zip(trained, both, strict=True):
        if parameter.ndim < 4:
            torch.testing.assert_close(parameter.grad, expected)
        else:
            halves = twins.halves(parameter)
            blocks = halves.split(parameter.grad[None])
            torch.testing.assert_close(halves.join(blocks).view_as(expected), expected)
            update = halves.join(orthogonalise(blocks, in_blocks=True)).view_as(expected)
            torch.testing.assert_close(update, orthogonalise(expected.flatten(1)).view_as(expected), rtol=0, atol=1e-5)


def test_a_stack_of_layers_is_halved_as_each_is():
    net = symmetric_network("vgg11_cifar", width=0.125)
    halves = Twins(net).halves(weight := net.layer("conv5_1").weight)
    stack = torch.randn(3, *weight.shape) * torch.tensor([1, 1e-3, 50]).view(-1, 1, 1, 1, 1)
    updates = [halves.join(orthogonalise(halves.split(some), in_blocks=True)) for some in (stack, *stack.split(1))]
    torch.testing.assert_close(updates[0], torch.cat(updates[1:]))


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
