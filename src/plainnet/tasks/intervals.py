"""Figures with 95% intervals, for images that come in groups. `groups` numbers each image's group, from 0.

Shares get the wider of Wilson's and Jeffreys's limits, which stay apart where a few images are all right. Images of one
group tend to fail together, so they count for fewer (Kish's design effect).
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

_Z = 1.959964
_SIGN_FLIPS = 20_000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    influence: np.ndarray
    """How far each group has moved the value."""


def named(**estimates: Estimate | None) -> dict[str, float | list[float] | None]:
    """Each as `X` and `X_interval`. None stands for a figure with nothing to count."""
    figures: dict[str, float | list[float] | None] = {}
    for name, each in estimates.items():
        figures[name] = None if each is None else each.value
        is_known = each is not None and math.isfinite(each.high - each.low)  # one group gives no interval
        figures[f"{name}_interval"] = [each.low, each.high] if each and is_known else None
    return figures


def numbered(units: np.ndarray) -> np.ndarray:
    return np.unique(units, return_inverse=True)[1]


def share(hits: np.ndarray, groups: np.ndarray, among: np.ndarray | None = None) -> Estimate | None:
    """The mean of values from 0 to 1, over the images `among`."""
    hits, owners = (hits, groups) if among is None else (hits[among], groups[among])
    if not len(hits):
        return None
    value = float(hits.mean(dtype=float))
    return _wilson(value, len(hits), (hits - value) / len(hits), owners, owners, groups.max() + 1)


def f1(is_true: np.ndarray, is_predicted: np.ndarray, groups: np.ndarray) -> Estimate | None:
    """F1 is 2J / (1 + J), where J is the share that is both among those that are either."""
    if (both := share(is_true & is_predicted, groups, is_true | is_predicted)) is None:
        return None
    value, low, high = (2 * each / (1 + each) for each in both[:3])
    return Estimate(value, low, high, both.influence)


def auc(is_true: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> Estimate | None:
    """The area under the ROC curve, from DeLong's placements."""
    members = scores[is_true]
    others = scores[~is_true]
    if not len(members) or not len(others):
        return None
    beaten = _share_below(members, others)
    value = float(beaten.mean())
    influence = np.empty(len(scores))
    influence[is_true] = (beaten - value) / len(members)
    influence[~is_true] = (1 - _share_below(others, members) - value) / len(others)
    # As many trials as Hanley and McNeil's variance implies, or fewer if the placements say so.
    trials = len(members) * len(others) / (1 + 0.6 * (len(scores) / 2 - 1))
    if variance := float(influence @ influence):
        trials = min(trials, value * (1 - value) / variance)
    rarer = groups[is_true if len(members) < len(others) else ~is_true]
    return _wilson(value, trials, influence, groups, rarer, groups.max() + 1)


def _share_below(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A tie counts for half."""
    ordered = np.sort(others)
    return (ordered.searchsorted(scores) + ordered.searchsorted(scores, "right")) / (2 * len(others))


def average_precision(is_true: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> Estimate | None:
    """The mean precision at each member's score, taken as a share of the members (Boyd et al., 2013)."""
    members = scores[is_true]
    at_least = (len(own) - np.sort(own).searchsorted(members) for own in (members, scores))
    precisions = np.zeros(len(scores))
    precisions[is_true] = np.divide(*at_least)
    return share(precisions, groups, is_true)


def _wilson(
    value: float, trials: float, influence: np.ndarray, owners: np.ndarray, counted: np.ndarray, groups: int
) -> Estimate:
    """`influence` and `owners` are for each image. `counted` has the groups of the images that limit the trials."""
    by_group = np.bincount(owners, influence, groups)
    squares = np.bincount(owners, influence**2, groups)
    # The few groups that hold all the mistakes say little of how alike a group's images are. Assume the worst of those.
    sizes = np.bincount(counted)
    worst = sizes @ sizes / len(counted)
    evidence = _effective_count(squares)
    seen = max(1.0, by_group @ by_group / squares.sum()) if evidence else 1.0
    count = trials * (evidence + 2) / (evidence * seen + 2 * max(seen, worst))
    middle = value + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(max(0.0, value * (1 - value)) / count + (_Z / (2 * count)) ** 2)
    wilsons = [(middle + side) / (1 + _Z**2 / count) for side in (-reach, reach)]
    jeffreys = betaincinv(count * value + 0.5, count * (1 - value) + 0.5, [0.025, 0.975])
    ends = np.clip([value, *wilsons, *jeffreys], 0, 1)
    return Estimate(value, float(ends.min()), float(ends.max()), by_group)


def _effective_count(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.sum() > 1e-30 else 0.0


def macro(parts: Iterable[Estimate | None]) -> Estimate | None:
    """The mean of those that there are. Their intervals add in squares (Zou and Donner), and more if they covary."""
    rows = []
    together = apart = np.zeros(1)
    for part in (part for part in parts if part is not None):
        rows.append((part.value, part.value - part.low, part.high - part.value))
        together = together + part.influence
        apart = apart + part.influence @ part.influence
    if not rows:
        return None
    values, *reaches = np.array(rows).T
    widening = math.sqrt(max(1, together @ together / apart[0])) if apart[0] else 1.0
    below, above = (min(own.mean(), widening * np.linalg.norm(own) / len(own)) for own in reaches)
    value = float(values.mean())
    return Estimate(value, float(value - below), float(value + above), together / len(rows))


def mean(values: np.ndarray, groups: np.ndarray) -> Estimate:
    """Of unbounded values, by Student's t."""
    value = float(values.mean(dtype=float))
    influence = np.bincount(groups, values - value) / len(values)
    reach = _student(influence, groups)
    return Estimate(value, value - reach, value + reach, influence)


def positive(value: float, influence: np.ndarray, groups: np.ndarray) -> Estimate:
    """For a mean of errors, which are skewed: Student's t on its logarithm. `influence` is for each image."""
    by_group = np.bincount(groups, influence)
    reach = _student(by_group, groups) / value if value else 0.0
    factor = math.exp(reach) if reach < 50 else math.inf
    return Estimate(value, value / factor, value * factor, by_group)


def _student(influence: np.ndarray, groups: np.ndarray) -> float:
    """Half the interval, from the jackknife's variance. If a few groups make most of it, it is less sure."""
    if len(influence) < 2:
        return math.inf
    left_out = influence / (1 - np.bincount(groups) / len(groups))
    freedom = min(len(influence) - 1, max(2.0, 1.5 * _effective_count(left_out**2)))
    return float(stdtrit(freedom, 0.975) * math.sqrt(left_out @ left_out * (1 - 1 / len(influence))))


def sign_flip_test(differences: np.ndarray, groups: np.ndarray) -> float:
    """The chance of so large a total, either way, if each group's sign were a toss. For lone images, McNemar's."""
    totals = np.bincount(groups, differences)
    totals = totals[totals != 0]
    random = np.random.default_rng(0)
    flipped = [random.choice([-1.0, 1.0], (100, len(totals))) @ totals for _ in range(_SIGN_FLIPS // 100)]
    return float((1 + np.sum(np.abs(flipped) >= abs(totals.sum()) * (1 - 1e-9))) / (1 + _SIGN_FLIPS))
