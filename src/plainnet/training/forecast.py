"""Roughly how long a run will take here. It is only ever printed, so its timing changes no result."""

import time

import torch
from torch import nn

from plainnet.engine import accelerate
from plainnet.nets.options import vary
from plainnet.nets.summary import summarise
from plainnet.runtime import computing, own_random_state
from plainnet.training.recipes import images_for_head
from plainnet.training.settings import Settings

# In multiply-adds of the probe's convolution, fitted to runs on two cores.
_PER_MULTIPLY_ADD, _PER_TRAINED_WEIGHT, _PER_FROZEN_WEIGHT, _PER_SAVED_WEIGHT = 0.9, 3000, 800, 3000
_PER_PIXEL = 6000  # loading it, which is most of a narrow network's time
_FIXED_SECONDS = 8  # building the network, saving it and drawing the report


def expected_seconds(settings: Settings, classes: int, counts: dict[str, int]) -> float:
    """`counts` holds the number of images in each split."""
    recipe, summary = settings.recipe, summarise(vary(settings.architecture, settings.options), classes)
    trained = [layer for layer in summary.layers if layer.parameters and layer.name not in recipe.frozen]
    backward = summary.layers[summary.layers.index(trained[0]) :]
    forward, weights = summary.multiply_adds, sum(layer.parameters for layer in trained)
    passes = forward + sum(layer.multiply_adds for layer in (*trained, *backward))
    image = _PER_MULTIPLY_ADD * passes + _PER_PIXEL * summary.size**2
    step = _PER_TRAINED_WEIGHT * weights + _PER_FROZEN_WEIGHT * (summary.parameters - weights)
    descent = 0 if recipe.optimiser == "none" else counts["train"] * (image + step / recipe.batch_size)
    once = counts.get("test", 0) + sum(images_for_head(recipe, counts["train"], classes))
    scoring = _PER_MULTIPLY_ADD * forward * (once + (recipe.epochs + 1) * counts.get("validation", 0))
    work = recipe.epochs * (descent + _PER_SAVED_WEIGHT * summary.parameters) + scoring
    return _FIXED_SECONDS + work / _multiply_adds_a_second(settings)


def _multiply_adds_a_second(settings: Settings) -> float:
    with computing(settings.precision, settings.threads), own_random_state("cpu"), torch.no_grad():
        convs = [nn.Conv2d(128, 128, 3, padding=1) for _ in range(3)]
        probe = accelerate(nn.Sequential(*convs, nn.MaxPool2d(2)).to(settings.device), settings.precision)
        images = 8 if settings.device == "cpu" else 256
        maps, seconds = torch.ones(images, 32, 32, 128, device=settings.device).permute(0, 3, 1, 2), []
        for _ in range(6):
            started = time.perf_counter()
            float(probe(maps)[0, 0, 0, 0])  # reading it waits for an accelerator
            seconds.append(time.perf_counter() - started)
    return sum(conv.weight.numel() for conv in convs) * images * 32 * 32 / min(seconds)
