import json
from functools import partial
from pathlib import Path

import pytest
from scipy.stats import ttest_rel

import plainnet
from plainnet.training.experiments import Trial, judge
from plainnet.training.run_folder import Epoch
from plainnet.training.train import Trainer

compare = partial(plainnet.compare, seeds=2, epochs=2, width=0.125, quiet=True)


def trials(*scores, errors=(0.5, 0.2)):
    fixed = {"learning_rate": 0, "train_loss": 0, "validation_loss": 0, "validation_metric": 0, "seconds": 1}
    history = [Epoch(epoch=index + 1, train_metric=1 - error, **fixed) for index, error in enumerate(errors)]
    return [Trial(score, 5000, history) for score in scores]


def test_verdicts_follow_a_paired_test():
    scores = (0.80, 0.85, 0.90), (0.82, 0.871, 0.919), (0.83, 0.84, 0.91), (0.70, 0.76, 0.80)
    arms = judge("abcd", [trials(*own) for own in scores])
    assert [arm.verdict for arm in arms] == ["baseline", "better", "within the noise", "worse"]
    interval = ttest_rel(scores[2], scores[0]).confidence_interval()
    assert (arms[2].difference - arms[2].margin, arms[2].difference + arms[2].margin) == pytest.approx(tuple(interval))
    assert arms[0].epochs_to_25_percent_error == pytest.approx(1 + 0.25 / 0.3)


def test_a_comparison_continues_shares_its_arms_and_leaves_the_test_split_alone(photos, monkeypatch):
    epochs = []
    run_epoch = Trainer.run_epoch

    def counted(self, advance):
        epochs.append(len(self.history))
        if len(epochs) == 4:
            raise KeyboardInterrupt
        return run_epoch(self, advance)

    monkeypatch.setattr(Trainer, "run_epoch", counted)
    with pytest.raises(KeyboardInterrupt):
        compare(photos, "activation", ["relu", "tanh"])
    first = compare(photos, "activation", ["relu", "tanh"])
    assert len(epochs) == 1 + 8 and {path.name for path in first.folder.iterdir()} == {
        "comparison.csv",
        "comparison.png",
    }
    second = compare(photos, "pooling", [None, "overlapping"])
    assert len(epochs) == 1 + 12 and second.arms[0].top1 == first.arms[0].top1
    assert {json.loads(path.read_text())["split"] for path in Path("runs/arms").glob("*/result.json")} == {"validation"}


def test_an_arm_that_diverges_is_a_finding(photos):
    arms = compare(photos, "learning_rate", [0.01, 1e20], recipe="classic", batch_size=8, seeds=1).arms
    assert arms[0].top1 > 0 and (arms[1].top1, arms[1].verdict) == (None, "diverged in 1 of 1 runs")
