"""Features, Grad-CAM and the perceptual loss, against hooks on the plain network."""

import numpy as np
import pytest
import torch
from samples import make_images, untrained_model
from torch.nn import functional as F

import plainnet
from plainnet import PlainnetError

IMAGES = make_images(3)[0]
BATCH = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255


def hooked(model, images, *layers):
    """Each layer's output and then the logits, for images in 0..1."""
    outputs = {}
    hooks = [
        model.net.layer(name).register_forward_hook(lambda _, __, y, name=name: outputs.update({name: y}))
        for name in layers
    ]
    logits = model.net(model.inputs(images.permute(0, 2, 3, 1) * 255))
    for hook in hooks:
        hook.remove()
    return [*(outputs[name] for name in layers), logits]


@pytest.mark.parametrize(
    ("arch", "layers"),
    [
        ("vgg16_cifar", ["relu3_2", "conv3_2", "bn1_1", "avgpool"]),
        ("alexnet_cifar", ["fc7", "norm1", "conv2", "relu2"]),
    ],
)
def test_features_are_the_layers_outputs(arch, layers):
    model = untrained_model(arch)
    features = model.features(IMAGES, layers)
    pooled = model.features(IMAGES[0], layers, pool="max")
    assert list(features) == layers
    for name, expected in zip(layers, hooked(model, BATCH, *layers), strict=False):
        np.testing.assert_allclose(features[name], expected.detach(), atol=1e-4)
        np.testing.assert_allclose(pooled[name], features[name][:1].max((2, 3)[: expected.ndim - 2]), atol=1e-4)
        assert (features[name].min() < 0) == name.startswith(("conv", "bn", "fc"))


@pytest.mark.parametrize("layer", ["conv2", "relu5", "pool1"])
def test_grad_cam_works_on_a_frozen_net_and_leaves_it_as_it_was(layer):
    model = untrained_model("alexnet_cifar")
    maps, logits = hooked(model, BATCH[:1], layer)
    (gradient,) = torch.autograd.grad(logits[0, 2], maps)
    heat = F.interpolate((gradient.mean((2, 3), True) * maps).sum(1, True).relu(), 32, mode="bilinear").detach()

    model.net.requires_grad_(False).train()
    with torch.inference_mode():
        explanation = plainnet.explain(model, IMAGES[0], label="blue", layer=layer)
    np.testing.assert_allclose(explanation.heat, heat[0, 0] / heat.max().clamp(min=1e-30), atol=1e-3)
    assert all(module.training and not module._forward_hooks for module in model.net.modules())
    assert all(weight.grad is None and not weight.requires_grad for weight in model.net.parameters())


def test_grad_cam_points_at_the_evidence(trained):
    image = np.concatenate([IMAGES[0][:, :16], IMAGES[2][:, 16:]], axis=1)
    red, blue = (plainnet.explain(trained, image, label=label).heat for label in ("red", "blue"))
    assert red[:, :16].mean() > red[:, 16:].mean() and blue[:, :16].mean() < blue[:, 16:].mean()


@pytest.mark.parametrize(
    ("arch", "plain", "gram"), [("vgg16_cifar", "relu2_2", "conv1_2"), ("alexnet_cifar", "fc6", "relu2")]
)
def test_the_loss_and_its_gradient(arch, plain, gram):
    model = untrained_model(arch)
    images = BATCH.clone().requires_grad_()
    targets = BATCH.flip(0, 2)
    (ours, our_maps, _), (theirs, their_maps, _) = (hooked(model, batch, plain, gram) for batch in (images, targets))
    grams = [torch.einsum("nchw,ndhw->ncd", maps, maps) / maps[0].numel() for maps in (our_maps, their_maps)]
    expected = F.mse_loss(ours, theirs) + 100 * F.mse_loss(*grams)

    loss = plainnet.PerceptualLoss(model, plain, {gram: 100}).train()
    found = loss(images, targets)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4) and loss(BATCH, BATCH) == 0
    gradient, expected_gradient = (torch.autograd.grad(value, images)[0] for value in (found, expected))
    assert (gradient - expected_gradient).norm() < 1e-2 * expected_gradient.norm()


def test_the_loss_holds_only_the_layers_that_it_needs():
    model = untrained_model("vgg16_cifar")
    loss = plainnet.PerceptualLoss(model, ["conv1_1"])
    assert [(p.numel(), p.requires_grad) for p in loss.parameters()] == [(16 * 27, False), (16, False)]
    assert all(weight.requires_grad for weight in model.net.parameters())
    assert list(plainnet.PerceptualLoss(model).layers) == ["relu1_2", "relu2_2", "relu3_3", "relu4_3"]


def test_gram_matrices_do_not_overflow_in_sixteen_bits():
    model = untrained_model("alexnet_cifar")
    model.net.layer("conv1").weight.data *= 200
    loss = plainnet.PerceptualLoss(model, gram_layers="relu1")
    images = (BATCH[:1], BATCH[1:2, :, :20])
    with torch.autocast("cpu", torch.float16):
        halved = loss(*images)
    assert halved.dtype == torch.float32 and halved.item() == pytest.approx(loss(*images).item(), rel=0.02)


@pytest.mark.parametrize(
    ("images", "targets", "message"),
    [
        (BATCH * 255, BATCH, r"0\.\.1"),
        (BATCH * 2 - 1, BATCH * 2 - 1, r"0\.\.1"),
        (BATCH[0], BATCH[0], "shaped"),
        (BATCH, BATCH[:2], "alike"),
        (BATCH[..., :7], BATCH[..., :7], "at least 8"),
    ],
)
def test_the_loss_refuses_what_it_would_misread(images, targets, message):
    loss = plainnet.PerceptualLoss(untrained_model("vgg11_cifar"))
    assert loss(BATCH * 3 - 1, BATCH) > 0  # a generator may overshoot
    with pytest.raises(PlainnetError, match=message):
        loss(images, targets)
