import pytest
import torch
from samples import needs_torchscript
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import plainnet
from plainnet import PlainnetError
from plainnet.nets.architectures import ARCHITECTURES
from plainnet.nets.summary import summarise

PARAMETERS = {
    "vgg11_cifar": 9_231_114,
    "vgg13_cifar": 9_416_010,
    "vgg16_cifar": 14_728_266,
    "vgg19_cifar": 20_040_522,
    "vgg11": 132_863_336,
    "vgg13": 133_047_848,
    "vgg16": 138_357_544,
    "vgg19": 143_667_240,
    "vgg11_bn": 132_868_840,
    "vgg13_bn": 133_053_736,
    "vgg16_bn": 138_365_992,
    "vgg19_bn": 143_678_248,
    "vgg11_lrn": 132_863_336,
    "vgg16_c": 133_638_952,
    "alexnet_2012": 60_965_224,
    "alexnet_ungrouped": 62_378_344,
    "alexnet": 61_100_840,
    "alexnet_cifar": 2_572_810,
}


def outline(name, **options):
    with torch.device("meta"):
        return plainnet.build(name, **options)


def summary_of(name, **options):
    return summarise(outline(name, **options).describe(), ARCHITECTURES[name].size)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_parameter_counts_and_the_summary_agree_with_the_module(name):
    net = outline(name).eval()
    shapes = []
    summary = summary_of(name)
    assert sum(parameter.numel() for parameter in net.parameters()) == summary.parameters == PARAMETERS[name]
    for row in summary.layers:
        net.layer(row.name).register_forward_hook(lambda module, args, y: shapes.append(y.shape[1:]))
    with FlopCounterMode(display=False) as counter:
        net(torch.empty(1, 3, summary.size, summary.size, device="meta"))
    assert shapes == [row.shape for row in summary.layers]
    assert counter.get_total_flops() == 2 * summary.multiply_adds


def test_the_papers_own_figures():
    assert summary_of("alexnet_2012").neurons == 659_272
    fields = {row.name: row.receptive_field for row in summary_of("vgg16").layers}
    assert [fields[name] for name in ("conv1_2", "conv5_3", "pool5", "fc6")] == [5, 196, 212, 404]


@pytest.mark.parametrize(
    ("name", "features", "classifier"),
    [
        ("alexnet", "0 3 6 8 10", [".1", ".4", ".6"]),
        ("vgg11", "0 3 6 8 11 13 16 18", [".0", ".3", ".6"]),
        ("vgg16_cifar", "0 3 7 10 14 17 20 24 27 30 34 37 40", [""]),
    ],
)
def test_keys_are_the_usual_ones(name, features, classifier):
    expected = [f"features.{index}.weight" for index in features.split()] + [
        f"classifier{c}.weight" for c in classifier
    ]
    assert [key for key, tensor in outline(name).state_dict().items() if tensor.ndim > 1] == expected


def test_lrn_follows_the_authors_code():
    found = plainnet.build("alexnet_cifar").layer("norm1")
    a = torch.tensor([100.0, 200, 0, 300, 100, 0]).view(1, 6, 1, 1).repeat(1, 1, 2, 2)
    # Squares within two channels add up to 5e4, 14e4, 15e4, 14e4, 10e4 and 10e4, and each is weighed by 1e-4 / 5.
    expected = torch.tensor([100 / 3**0.75, 200 / 4.8**0.75, 0, 300 / 4.8**0.75, 100 / 4**0.75, 0])
    for module in (found, plainnet.accelerate(nn.Sequential(found))):
        torch.testing.assert_close(module(a)[0, :, 0, 0], expected)


def test_options():
    def names(name, **options):
        return " ".join(outline(name, **options).layers(nn.Module))

    assert names("alexnet_2012").startswith("conv1 relu1 norm1 pool1 conv2 relu2 norm2 pool2 conv3 relu3 conv4")
    assert names("alexnet_2012", lrn=False, activation="tanh", batch_norm=True).startswith("conv1 bn1 tanh1 pool1")
    assert names("vgg11", lrn=True) == names("vgg11_lrn") and names("vgg11_lrn").count("norm") == 1
    assert "conv3 relu3 conv5 relu5 pool5" in names("alexnet", drop_conv="conv4")
    assert names("vgg11_cifar", dense=[9], activation="sigmoid").endswith("avgpool fc6 sigmoid6 drop6 fc7")
    assert outline("alexnet_2012", pooling="plain").layer("pool5").kernel_size == 2
    assert outline("vgg11_cifar", pooling="overlapping").layer("pool1").kernel_size == 3
    assert outline("vgg16", dropout=0.2).layer("drop7").p == 0.2
    assert outline("vgg16", width=0.25).layer("conv5_3").out_channels == 128
    assert outline("alexnet_2012", size=131).layer("fc6").in_features == 256 * 3 * 3


@pytest.mark.parametrize(
    ("name", "kernel", "kernels"),
    [("vgg13", 5, [5] * 5), ("vgg16", 7, [3, 3, 3, 3, 7, 7, 7]), ("alexnet", 7, [11, 5, 7])],
)
def test_one_large_kernel_sees_as_far_as_the_stack(name, kernel, kernels):
    net = outline(name, kernel=kernel)
    assert [conv.kernel_size[0] for conv in net.layers(nn.Conv2d).values()] == kernels
    assert summary_of(name, kernel=kernel).layers[-1] == summary_of(name).layers[-1]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_any_size_works_and_an_impossible_one_is_refused_with_the_minimum(name):
    net = outline(name, classes=7).eval()
    minimum = summary_of(name).minimum_size
    for shape in ((minimum, minimum), (300, minimum + 5)):
        assert net(torch.empty(2, 3, *shape, device="meta")).shape == (2, 7)
    assert outline(name, size=minimum).options.size == minimum
    with pytest.raises(PlainnetError, match=f"minimum is {minimum}"):
        net(torch.empty(2, 3, 300, minimum - 1, device="meta"))
    with pytest.raises(PlainnetError, match=f"minimum is {minimum}|from {minimum} to"):
        outline(name, size=minimum - 1)
    with pytest.raises(RuntimeError):  # so the minimum is no larger than it has to be
        net.features(torch.empty(2, 3, 300, minimum - 1, device="meta"))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tool", ["fx", pytest.param("script", marks=needs_torchscript)])
def test_a_network_is_a_plain_module_to_pytorchs_tools(tool):
    net = plainnet.build("alexnet_cifar").eval()
    x = torch.randn(2, 3, 32, 32)
    converted = torch.fx.symbolic_trace(net) if tool == "fx" else torch.jit.script(net)
    torch.testing.assert_close(converted(x), net(x))


def test_a_deep_plain_network_starts_with_a_signal():
    assert plainnet.build("vgg19_cifar", batch_norm=False)(torch.randn(8, 3, 32, 32)).std(0).mean() > 0.01


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vgg17", {}, "'vgg17'.*vgg16_cifar"),
        ("vgg16", {"depth": 3}, "option 'depth'"),
        ("vgg16", {"drop_conv": "conv1"}, "conv1_1, conv1_2"),
        ("vgg16", {"dropout": 1}, "dropout must be"),
        ("vgg16", {"dense": [0]}, "dense must be"),
        ("vgg11", {"kernel": 7}, "no stack of 3"),
        ("vgg11_cifar", {"dropout": 0.5}, "no hidden dense layer"),
        ("alexnet_2012", {"drop_conv": "conv1"}, "cannot divide 3 channels"),
    ],
)
def test_an_impossible_network_is_explained(name, options, message):
    with pytest.raises(PlainnetError, match=message):
        outline(name, **options)
