import pytest
import torch

import plainnet


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("vgg11_cifar", 9_231_114), ("vgg13_cifar", 9_416_010), ("vgg16_cifar", 14_728_266), ("vgg19_cifar", 20_040_522)],
)
def test_parameter_counts(name, parameters):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in plainnet.build(name, classes=10).parameters()) == parameters


def test_keys_and_shapes_are_the_usual_ones():
    net = plainnet.build("vgg16_cifar", classes=7)
    convs = [key.split(".")[1] for key, value in net.state_dict().items() if value.ndim == 4]
    assert convs == ["0", "3", "7", "10", "14", "17", "20", "24", "27", "30", "34", "37", "40"]
    assert list(net.state_dict())[-2:] == ["classifier.weight", "classifier.bias"]
    assert net(torch.randn(2, 3, 32, 32)).shape == (2, 7)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(plainnet.PlainnetError, match=r"'vgg17'.*vgg16_cifar"):
        plainnet.build("vgg17")
