"""Each fused operation against its own wording in PyTorch, which float64 takes."""

import torch
from float64_reference import examples, relative_error
from hypothesis import given
from hypothesis import strategies as st

from plainnet.engine import perceptual
from plainnet.engine.cpu.memory import Workspace

OPERATIONS = {
    "unit_distance": lambda a, b, w: perceptual.unit_distance(a, b, w, Workspace()),
    "paired_moments": lambda a, b, w: perceptual.paired_moments(a, b, Workspace()),
    "l2_pool": lambda a, b, w: perceptual.l2_pool(a, Workspace()) + perceptual.l2_pool(b, Workspace()),
    "gram": lambda a, b, w: perceptual.gram(a, Workspace()) + perceptual.gram(b, Workspace()),
}


def maps(*shape):
    return (torch.randn(shape).relu() + 0.01).contiguous(memory_format=torch.channels_last).requires_grad_()


@examples(80)
@given(
    st.sampled_from(sorted(OPERATIONS)),
    st.integers(1, 3),
    st.booleans(),
    st.tuples(st.sampled_from([16, 48, 80]), st.integers(1, 23), st.integers(1, 23)),
)
def test_values_and_gradients(name, images, one_for_all, shape):
    torch.manual_seed(0)
    a = maps(images, *shape)
    b = maps(1 if one_for_all else images, *shape)
    weights = torch.rand(shape[0])
    found = OPERATIONS[name](a, b, weights)
    expected = OPERATIONS[name](a.double(), b.double(), weights.double())
    assert relative_error(found, expected) < 1e-5
    dy = torch.randn_like(found)
    for ours, theirs in zip(*(torch.autograd.grad(y, (a, b), dy) for y in (found, expected)), strict=True):
        assert relative_error(ours, theirs) < 1e-5


def test_a_pixel_of_zeros_has_a_finite_gradient_and_second_derivatives_work():
    a = maps(1, 16, 3, 3)
    b = maps(1, 16, 3, 3)
    weights = torch.rand(16)

    def curvature(a, b, weights):
        (slope,) = torch.autograd.grad(OPERATIONS["unit_distance"](a, b, weights).sum(), a, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), a)[0]

    assert relative_error(curvature(a, b, weights), curvature(a.double(), b.double(), weights.double())) < 1e-4
    a.data[..., 0, 0] = 0
    distance = OPERATIONS["unit_distance"](a, b, weights)
    assert "Kernels" in distance.grad_fn.name() and torch.autograd.grad(distance.sum(), a)[0].isfinite().all()
