import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics

from plainnet.tasks import TASKS, intervals


@given(classes=st.integers(2, 8), seed=st.integers(0, 999))
def test_figures_for_classes_are_scikit_learns(classes, seed):
    random = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(classes), random.geometric(0.6, 60 - classes) % classes])
    probabilities = random.dirichlet(np.ones(classes), 60).round(1)  # so that there are ties
    predicted = probabilities.argmax(1)
    score = TASKS["classes"].score(probabilities, labels, np.arange(60), range(classes), 0.8)
    for label, row in enumerate(score["by_class"]):
        is_true = labels == label
        assert row["auc"] == pytest.approx(metrics.roc_auc_score(is_true, probabilities[:, label]))
        assert row["f1"] == pytest.approx(metrics.f1_score(is_true, predicted == label))
        assert row["specificity"] == pytest.approx(metrics.recall_score(~is_true, predicted != label))
        members = probabilities[is_true, label]
        assert np.mean(members > row["threshold"]) < 0.8 <= row["threshold_sensitivity"]
    assert score["balanced_top1"] == pytest.approx(metrics.balanced_accuracy_score(labels, predicted))
    likeliest = np.argsort(-probabilities, kind="stable")[:, :5]  # as `predict` lists them
    assert score["top5"] == pytest.approx((likeliest == labels[:, None]).any(1).mean())
    interval = binomtest(int((predicted == labels).sum()), 60).proportion_ci(method="wilson")
    assert score["top1_interval"] == pytest.approx(list(interval), abs=0.015)


@given(seed=st.integers(0, 999))
def test_figures_for_tags_and_values_are_scikit_learns(seed):
    random = np.random.default_rng(seed)
    tags = np.vstack([np.eye(3), random.random((37, 3)) < 0.3])
    outputs = (0.3 * tags + 0.7 * random.random(tags.shape)).round(1)
    groups = np.arange(40) // 3
    score = TASKS["multilabel"].score(outputs, tags, groups, "abc", 0.9)
    assert score["mean_ap"] == pytest.approx(metrics.average_precision_score(tags, outputs))
    assert score["auc"] == pytest.approx(metrics.roc_auc_score(tags, outputs))
    score = TASKS["regression"].score(outputs, tags, groups, "abc", 0.9)
    assert score["r2"] == pytest.approx(metrics.r2_score(tags, outputs))
    assert score["mae"] == pytest.approx(metrics.mean_absolute_error(tags, outputs))
    assert score["r2_interval"][0] < score["r2"] < score["r2_interval"][1] < 1


@pytest.mark.parametrize("right", [0, 7, 10])
def test_copies_do_not_narrow_the_interval(right):
    correct = np.arange(10) < right
    units = np.arange(10)
    assert intervals.share(correct.repeat(5), units.repeat(5))[:3] == pytest.approx(intervals.share(correct, units)[:3])


def test_a_perfect_auc_from_four_defects_leaves_room_for_the_truth():
    is_defect = np.arange(130) < 4
    found = intervals.auc(is_defect, is_defect.astype(float), np.arange(130))
    assert found.value == 1 and found.low < 0.83


def test_the_sign_flip_test_of_lone_images_is_mcnemars():
    differences = np.repeat([1.0, -1, 0], [14, 5, 40])
    assert intervals.sign_flip_test(differences, np.arange(59)) == pytest.approx(binomtest(5, 19).pvalue, abs=0.006)
    assert intervals.sign_flip_test(differences, np.repeat([0, 1, 2], [14, 5, 40])) > 0.4


@pytest.mark.parametrize("task", TASKS)
def test_intervals_cover_the_truth(task):
    coverage = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "intervals.py")["coverage"]
    assert min(coverage(task, (0.93, 0.07), 1.5, (60, 5, 0.5), trials=200).values()) >= 0.92
