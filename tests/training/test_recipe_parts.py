import json

import numpy as np
import pytest
import torch
from float64_reference import relative_error
from safetensors.torch import load_file
from samples import make_images
from torch.nn import functional as F

import plainnet
from plainnet.data.known import CIFAR10_CLASSES
from plainnet.data.reading import Reading
from plainnet.data.sources import locate, read_dataset
from plainnet.nets.layers import unroll
from plainnet.nets.options import vary
from plainnet.training.config import Config
from plainnet.training.init import initialise
from plainnet.training.muon import Muon, orthogonalise
from plainnet.training.optim import Optimisers, rate_factor
from plainnet.training.recipes import CLASSIC, TUNED, TUNED_FOR_PHOTOS, TUNED_UNNORMALISED, recipe_for, scaled


def by_singular_values(matrix):
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(16, 144), (64, 27)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_orthogonalising_applies_the_polynomial_to_each_singular_value(shape, dtype, tolerance):
    matrix = torch.randn(shape) * 1e-4
    assert relative_error(orthogonalise(matrix.to(dtype)), by_singular_values(matrix)) < tolerance
    assert not orthogonalise(torch.zeros(shape, dtype=dtype)).any()


def test_muon_steps_by_the_formula():
    weight = torch.nn.Parameter(torch.randn(9, 4, 3, 3))
    muon = Muon([{"params": [weight]}], 0.1, 0.6, torch.float32)
    expected = weight.detach().double()
    velocity = 0
    for gradient in torch.randn(3, *weight.shape):
        velocity = 0.6 * velocity + gradient
        update = by_singular_values((gradient + 0.6 * velocity).flatten(1)).view(weight.shape)
        expected = expected * 3 / expected.norm() - 0.1 * update
        weight.grad = gradient.clone()
        muon.step()
    assert relative_error(weight, expected) < 1e-5


def test_the_first_layer_whitens_and_is_frozen():
    net = plainnet.build("vgg11_cifar")
    images = F.avg_pool2d(torch.randn(50, 3, 33, 33), 2, 1) * 4
    initialise(net, "whitened", images)
    responses = F.conv2d(images, net.features[0].weight).transpose(0, 1).flatten(1)
    torch.testing.assert_close(responses[:54:2].cov(), torch.eye(27), atol=0.02, rtol=0)
    torch.testing.assert_close(responses[1:54:2], -responses[:54:2])
    assert not net.features[0].weight.requires_grad


def test_grey_images_leave_no_silent_filter():
    net = plainnet.build("vgg11_cifar")
    images = torch.randn(20, 1, 32, 32).expand(-1, 3, -1, -1)
    initialise(net, "whitened", images)
    assert net.features[:2](images).std((0, 2, 3)).min() > 0.25


def test_schedules():
    assert [rate_factor(TUNED, step, 12, []) for step in (0, 3, 12)] == [1, 0.75, 0]
    assert [rate_factor(CLASSIC, step, 12, []) for step in (0, 4, 12)] == pytest.approx([1, 0.75, 0])
    assert rate_factor(TUNED_UNNORMALISED, 0, 1000, []) < 0.05


def test_without_batch_norm_every_layer_starts_at_its_scale():
    net = plainnet.build("alexnet_cifar").eval()
    x = torch.randn(8, 3, 32, 32)
    initialise(net, "unit_variance", x)
    deviations = {}
    for name in ("conv2", "conv5", "fc7"):
        net.layer(name).register_forward_hook(
            lambda module, args, y, name=name: deviations.update({name: y.std().item()})
        )
    net(x)
    assert deviations == pytest.approx({"conv2": 64, "conv5": 1, "fc7": 1}, rel=1e-3)


def test_longer_runs_take_smaller_steps_and_more_augmentation():
    recipes = [scaled(TUNED_FOR_PHOTOS, {"epochs": epochs}, 50_000, 32) for epochs in (1, 8, 20, 50, 1000)]
    rates = [recipe.learning_rate for recipe in recipes]
    changes = [(recipe.augmentation.shift, recipe.augmentation.cutout) for recipe in recipes]
    assert rates == sorted(rates, reverse=True) and rates[0] == rates[1] > rates[2]
    assert changes == sorted(changes) and changes[0] == (2, 0) and changes[-1] == (4, 14)
    assert scaled(TUNED_FOR_PHOTOS, {"epochs": 20}, 500, 32).augmentation.cutout == 0


@pytest.mark.parametrize(("images", "epochs"), [(500, 10), (5000, 12), (45_000, 24), (10**6, 24)])
def test_the_length_follows_the_number_of_images(images, epochs):
    assert scaled(TUNED, {}, images, 32).epochs == scaled(TUNED_FOR_PHOTOS, {}, images, 32).epochs == epochs


@pytest.mark.parametrize(("size", "expected"), [(32, (250, 0.035, 2)), (96, (500, 0.035, 9))])
def test_without_batch_norm_only_small_inputs_get_the_smaller_batch(size, expected):
    images, labels = make_images(30)
    dataset = read_dataset(locate((images, labels)), Reading())
    config = Config(arch="alexnet_cifar", size=size, epochs=5, balance=False)
    table = vary(config.arch, config)
    recipe = recipe_for(config, table, unroll(table, 3), dataset, np.arange(30).repeat(300), None)
    assert (recipe.batch_size, recipe.learning_rate, recipe.augmentation.shift) == expected


def test_renamed_classes_lose_only_what_the_announced_flag_gives_back(capsys):
    images = make_images(40)[0]

    def recipe(classes, **options):
        model = plainnet.train((images, list(classes) * 4), epochs=1, width=0.125, **options)
        return json.loads((model.run / "settings.json").read_text())["recipe"], capsys.readouterr().err

    known, said = recipe(CIFAR10_CLASSES)
    assert known["symmetric"] and known["augmentation"]["colour_jitter"] and "--photos is on" in said
    renamed = ["plane", *CIFAR10_CLASSES[1:]]
    own, said = recipe(renamed)
    assert not own["symmetric"] and own["spans"] == known["spans"] and "add --photos" in said
    assert recipe(renamed, photos=True)[0] == known


def test_a_stack_is_orthogonalised_as_its_matrices_are():
    stack = torch.randn(3, 16, 40) * torch.tensor([1, 1e-3, 50])[:, None, None]
    torch.testing.assert_close(orthogonalise(stack), torch.stack([orthogonalise(matrix) for matrix in stack]))


def test_a_dead_units_momentum_ends_at_zero_and_not_in_subnormal_numbers(photos, tmp_path, monkeypatch):
    def fading(self, step=Optimisers.step):
        for weight in (self.net.layer("conv3").weight, self.net.layer("fc6").weight):
            is_first = not any(optimiser.state.get(weight) for optimiser in self.each)
            weight.grad[0] = 1e-30 if is_first else 0
        step(self)

    monkeypatch.setattr(Optimisers, "step", fading)
    options = {"arch": "alexnet_cifar", "width": 0.125, "epochs": 2, "batch_size": 2, "device": "cpu"}
    plainnet.train(photos, out=tmp_path / "run", quiet=True, **options)
    saved = load_file(tmp_path / "run" / "checkpoint.safetensors")
    for name in ("momentum_buffer.features.8.weight", "exp_avg.classifier.0.weight"):
        assert not saved[name][0].any()
        assert saved[name][1:].any()
