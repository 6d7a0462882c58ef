import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from plainnet.analysis.report.classes import by_class
from plainnet.tasks import Classes, wilson_interval


@given(classes=st.integers(2, 8), seed=st.integers(0, 999))
def test_figures_agree_with_counting(classes, seed):
    random = np.random.default_rng(seed)
    rows = np.arange(60)
    labels = np.concatenate([np.arange(classes), random.geometric(0.6, 60 - classes) % classes])
    probabilities = random.dirichlet(np.ones(classes), 60).round(1)  # so that there are ties
    predicted = probabilities.argmax(1)
    ours = by_class(labels, probabilities)
    score = Classes().score(probabilities, labels, rows)
    for label in range(classes):
        members = probabilities[labels == label, label]
        strangers = probabilities[labels != label, label]
        assert ours["AUC"][label] == pytest.approx((1 + np.sign(members[:, None] - strangers).mean()) / 2)
        assert ours["Recall"][label] == pytest.approx(np.mean(predicted[labels == label] == label))
        assert ours["Specificity"][label] == pytest.approx(np.mean(predicted[labels != label] != label))
    assert score["balanced_top1"] == pytest.approx(ours["Recall"].mean())
    likeliest = np.argsort(-probabilities, kind="stable")[:, :5]  # as `predict` lists them
    assert score["top5"] == pytest.approx((likeliest == labels[:, None]).any(1).mean())
    interval = binomtest(int((predicted == labels).sum()), 60).proportion_ci(method="wilson")
    assert score["top1_interval"] == pytest.approx(list(interval), abs=1e-6)


@pytest.mark.parametrize("right", [0, 7, 10])
def test_copies_do_not_narrow_the_interval(right):
    correct = np.arange(10) < right
    units = np.arange(10)
    assert wilson_interval(correct.repeat(5), units.repeat(5)) == pytest.approx(wilson_interval(correct, units))
