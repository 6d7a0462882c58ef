"""Temperature scaling (Guo et al., 2017): one number that makes the probabilities honest and changes no ranking."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_WIDEST_FACTOR = 20


def fit_temperature(logits: Tensor, labels: Tensor, offsets: Tensor | float = 0.0) -> float:
    """The T for which softmax(logits / T + offsets) is likeliest on these held-out images.

    As in Platt's method the labels are doubted slightly, by 1 / (images + 2). Otherwise a few images that are all
    classified correctly would ask for infinite confidence.
    """
    logits, (images, classes) = logits.double(), logits.shape
    doubt = 1 / (images + 2)
    targets = F.one_hot(labels, classes) * (1 - doubt) + doubt / classes
    low, high = -math.log(_WIDEST_FACTOR), math.log(_WIDEST_FACTOR)
    for _ in range(30):  # the loss is convex in 1 / T, so bisect on the sign of its slope
        middle = (low + high) / 2
        too_confident = torch.sum(((logits / math.exp(middle) + offsets).softmax(1) - targets) * logits) > 0
        low, high = (middle, high) if too_confident else (low, middle)
    return math.exp((low + high) / 2)
