import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plainnet import PlainnetError
from plainnet.data.dataset import UNSPLIT, Part, join_parts
from plainnet.data.splits import make_splits


def dataset_of(counts, split=UNSPLIT, copies=1, extra=()):
    labels = np.repeat(np.arange(len(counts)), counts)
    parts = [Part("", split, np.arange(len(labels))[:, None], labels)] * copies
    return join_parts([str(label) for label in range(len(counts))], [*parts, *extra])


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
    dataset = dataset_of([5000] * 10, "train", extra=[Part("", "test", -np.ones((3, 1)), [0, 1, 2])])
    splits = make_splits(dataset, 0)
    assert splits["test"].tolist() == [50_000, 50_001, 50_002]
    assert np.bincount(dataset.labels[splits["validation"]]).tolist() == [50] * 10


def test_identical_images_stay_on_one_side():
    dataset = dataset_of([20, 20], copies=3)
    assert sum(len(set(dataset.digests[rows])) for rows in make_splits(dataset, 0).values()) == 40


@pytest.mark.parametrize(
    ("counts", "split", "message"),
    [([9], UNSPLIT, "two classes"), ([1, 1], UNSPLIT, "two different images"), ([9, 9], "test", "no training images")],
)
def test_data_that_cannot_be_trained_on(counts, split, message):
    with pytest.raises(PlainnetError, match=message):
        make_splits(dataset_of(counts, split), 0)
