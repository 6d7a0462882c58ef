"""`accelerate` on code that we did not write. These libraries are in benchmarks/peers/requirements.txt."""

import copy
import io

import pytest
import torch
from float64_reference import relative_error
from torch.nn.utils import prune

from plainnet import accelerate

pytestmark = pytest.mark.filterwarnings("ignore")
MAKERS = {
    "torchvision vgg11_bn": lambda library: library.models.vgg11_bn(),
    "torchvision alexnet": lambda library: library.models.alexnet(),
    "torchvision resnet18": lambda library: library.models.resnet18(),
    "torchvision resnext50": lambda library: library.models.resnext50_32x4d(),
    "timm vgg11": lambda library: library.create_model("vgg11"),
    "timm resnet18": lambda library: library.create_model("resnet18"),
    "lpips vgg": lambda library: library.LPIPS(net="vgg", pnet_rand=True, pretrained=False),
    "lpips alex": lambda library: library.LPIPS(net="alex", pnet_rand=True, pretrained=False),
}


@pytest.mark.parametrize("name", MAKERS)
def test_the_contract_holds(name):
    library = pytest.importorskip(name.split()[0], reason=f"{name.split()[0]} is not installed")
    net = MAKERS[name](library).eval()
    convs = [layer for layer in net.modules() if isinstance(layer, torch.nn.Conv2d)]
    inputs = [torch.rand(2, 3, 96, 96, requires_grad=True) for _ in range(1 + ("lpips" in name))]
    expected = net(*inputs)
    seen = []
    (expected_gradient,) = torch.autograd.grad(expected.sum(), inputs[0])

    for precision, frozen, tolerance in (("exact", False, 1e-5), ("exact", True, 1e-5), ("fast", True, 4e-3)):
        quick = accelerate(net, precision, frozen)
        found = quick(*inputs)
        assert relative_error(found, expected) < tolerance and found.stride() == expected.stride()
        assert relative_error(torch.autograd.grad(found.sum(), inputs[0])[0], expected_gradient) < 0.1  # ties in ReLU
        assert isinstance(quick, type(net)) and list(quick.state_dict()) == list(net.state_dict())

    quick = accelerate(net)
    torch.save(copy.deepcopy(quick), file := io.BytesIO())
    assert relative_error(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(*inputs), expected) < 1e-5
    prune.l1_unstructured(convs[1], "weight", 0.5)
    convs[2].register_forward_hook(lambda _, __, output: seen.append(output.clone()))
    assert relative_error(quick(*inputs), net(*inputs)) < 1e-5
    assert relative_error(seen[0], seen[len(inputs)]) < 1e-5 and seen[0].stride() == seen[len(inputs)].stride()
