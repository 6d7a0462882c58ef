from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics

from plainnet.analysis.metrics import Outcomes, wilson_interval


@given(classes=st.integers(2, 8), seed=st.integers(0, 999))
def test_figures_agree_with_scikit_learn(classes, seed):
    random, rows = np.random.default_rng(seed), np.arange(60)
    labels = np.concatenate([np.arange(classes), random.geometric(0.6, 60 - classes) % classes])
    probabilities = random.dirichlet(np.ones(classes), 60).round(1)  # so that there are ties
    outcomes = Outcomes(
        dataset=SimpleNamespace(units=rows, skipped=[]),
        split="test",
        rows=rows,
        classes=list(map(str, range(classes))),
        labels=labels,
        probabilities=probabilities,
    )
    predicted, ours, score = probabilities.argmax(1), outcomes.by_class(), outcomes.score()
    expected = metrics.precision_recall_fscore_support(labels, predicted, average=None, zero_division=np.nan)
    np.testing.assert_allclose([ours.precision, ours.recall, ours.f1, ours.images], expected)
    for label in range(classes):
        assert ours.auc[label] == pytest.approx(metrics.roc_auc_score(labels == label, probabilities[:, label]))
        assert ours.specificity[label] == pytest.approx(metrics.recall_score(labels != label, predicted != label))
    assert score["balanced_top1"] == pytest.approx(metrics.balanced_accuracy_score(labels, predicted))
    interval = binomtest(int((predicted == labels).sum()), 60).proportion_ci(method="wilson")
    assert score["top1_interval"] == pytest.approx(list(interval), abs=1e-6)


@pytest.mark.parametrize("right", [0, 7, 10])
def test_copies_do_not_narrow_the_interval(right):
    correct, units = np.arange(10) < right, np.arange(10)
    assert wilson_interval(correct.repeat(5), units.repeat(5)) == pytest.approx(wilson_interval(correct, units))
