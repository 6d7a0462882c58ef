from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plainnet import PlainnetError
from plainnet.data.dataset import UNSPLIT, Part, hashed_groups, join_parts
from plainnet.data.reading import Reading
from plainnet.data.splits import fewer, make_splits
from plainnet.data.survey import survey


def dataset_of(counts, split=UNSPLIT, copies=1, extra=(), groups=None):
    labels = np.repeat(np.arange(len(counts)), counts)
    parts = [Part("", split, np.arange(len(labels))[:, None, None], labels)] * copies
    listing = join_parts([str(label) for label in range(len(counts))], [*parts, *extra])
    return survey(
        replace(listing, groups={} if groups is None else {"patient": hashed_groups("patient", groups.tolist())}),
        "digits",
        Reading(),
    )


@given(counts=st.lists(st.integers(2, 200), min_size=2, max_size=12), seed=st.integers(0, 99))
def test_splits_are_a_seeded_stratified_partition(counts, seed):
    dataset = dataset_of(counts)
    splits = make_splits(dataset, seed)
    assert sorted(np.concatenate(list(splits.values()))) == list(range(sum(counts)))
    assert set(dataset.labels[splits["train"]]) == set(range(len(counts)))
    assert np.all(abs(np.bincount(dataset.labels[splits["test"]], minlength=len(counts)) - np.array(counts) / 5) <= 1)
    assert all(np.array_equal(rows, splits[name]) for name, rows in make_splits(dataset, seed).items())


def test_the_seed_changes_the_split():
    dataset = dataset_of([50, 50])
    assert set(make_splits(dataset, 0)["test"]) != set(make_splits(dataset, 1)["test"])


def test_a_given_test_split_is_kept_and_one_percent_of_cifar_validates():
    dataset = dataset_of([5000] * 10, "train", extra=[Part("", "test", -np.ones((3, 1, 1)), [0, 1, 2])])
    splits = make_splits(dataset, 0)
    assert splits["test"].tolist() == [50_000, 50_001, 50_002]
    assert np.bincount(dataset.labels[splits["validation"]]).tolist() == [50] * 10


def test_identical_images_stay_on_one_side():
    dataset = dataset_of([20, 20], copies=3)
    assert sum(len(set(dataset.digests[rows])) for rows in make_splits(dataset, 0).values()) == 40


def test_copies_of_given_test_images_are_reported_and_not_trained_on(capsys):
    dataset = dataset_of([20, 20], "train", extra=[Part("", "test", np.array([3, 99])[:, None, None], [0, 1])])
    splits = make_splits(dataset, 0)
    assert splits["test"].tolist() == [40, 41] and 3 not in np.concatenate([*splits.values()])
    assert "1 duplicate of test images" in capsys.readouterr().err
    assert [rows.tolist() for rows in dataset.duplicates()] == [[3, 40]]


@given(patients=st.integers(10, 60), mixed=st.booleans(), seed=st.integers(0, 99))
def test_groups_stay_whole_and_every_class_is_on_both_sides(patients, mixed, seed):
    groups = np.random.default_rng(seed).integers(patients, size=300) + np.repeat([0, 100 * (not mixed)], [200, 100])
    dataset = dataset_of([200, 100], groups=groups.astype(str))
    splits = make_splits(dataset, seed)
    assert sum(len(set(groups[rows])) for rows in splits.values()) == len(set(groups))
    assert set(dataset.labels[splits["train"]]) == set(dataset.labels[splits["test"]]) == {0, 1}
    assert 30 <= len(splits["test"]) <= 90


def test_groups_that_are_the_classes_cannot_be_split():
    with pytest.raises(PlainnetError, match="two groups"):
        make_splits(dataset_of([9, 9], groups=np.repeat(["control", "treated"], 9)), 0)


@pytest.mark.parametrize(
    ("counts", "split", "message"),
    [([9], UNSPLIT, "two classes"), ([1, 1], UNSPLIT, "two different images"), ([9, 9], "test", "no training images")],
)
def test_data_that_cannot_be_trained_on(counts, split, message):
    with pytest.raises(PlainnetError, match=message):
        make_splits(dataset_of(counts, split), 0)


def test_fewer_images_keep_the_classes_in_proportion():
    dataset = SimpleNamespace(strata=np.repeat([0, 1, 3], [70, 30, 1]))
    rows = np.arange(10, 101)
    small, large = (fewer(dataset, rows, count, seed=0) for count in (10, 31))
    assert np.bincount(dataset.strata[large]).tolist() == [20, 10, 0, 1] and set(small) < set(large) < set(rows)
    with pytest.raises(PlainnetError, match=r"from 3 .* to 91"):
        fewer(dataset, rows, 92, seed=0)
