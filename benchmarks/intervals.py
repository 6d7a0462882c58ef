"""How often the 95% intervals cover the truth, in simulations with groups and rare classes.

python benchmarks/intervals.py [--trials 1000]

A simulated model's scores have noise of which a part is shared within each group. The truth is its figure on 200,000
images, for the classes that the sample has.
"""

import argparse
from itertools import product

import numpy as np
from scipy.special import expit, softmax

from plainnet.tasks import TASKS
from plainnet.terminal import muted

FIGURES = {
    "classes": ("top1", "balanced_top1", "auc"),
    "multilabel": ("mean_ap", "auc", "tag_accuracy"),
    "regression": ("mae", "r2"),
}
PER_CLASS = {"balanced_top1": "recall", "auc": "auc", "mean_ap": "average_precision"}
# Groups, their mean size, and the share of the noise that a group has in common.
DESIGNS = ((150, 1, 0.0), (60, 5, 0.5), (25, 12, 0.8), (100, 4, 0.1))
FREQUENCIES = {"two, one rare": (0.93, 0.07), "four, uneven": (0.6, 0.25, 0.1, 0.05)}


def simulate(random, task, frequencies, skill, groups, size, shared):
    """Outputs, targets and groups. A group has one class, as a patient has."""
    owners = np.arange(groups).repeat(random.geometric(1 / size, groups))
    shape = len(owners), len(frequencies)

    def noise():
        return shared**0.5 * random.normal(size=(groups, shape[1]))[owners] + (1 - shared) ** 0.5 * random.normal(
            size=shape
        )

    if task == "classes":
        labels = random.choice(len(frequencies), groups, p=frequencies)[owners]
        return softmax(skill * np.eye(shape[1])[labels] + noise(), 1), labels, owners
    if task == "multilabel":
        tags = (random.random((groups, shape[1])) < np.minimum(frequencies, 0.4))[owners].astype(float)
        return expit(skill * (tags - 0.5) + noise()), tags, owners
    values = noise()[:, : shape[1] // 2]
    return values + noise()[:, : shape[1] // 2] / skill, values, owners


def coverage(task, frequencies, skill, design, trials):
    random = np.random.default_rng(0)

    def figures(groups):
        outputs, targets, owners = simulate(random, task, frequencies, skill, groups, *design[1:])
        with muted(True):
            return TASKS[task].score(outputs, targets, owners, list(range(outputs.shape[1])), 0.9)

    truth = figures(200_000 // design[1])

    def covers(score, name):
        true = truth[name]
        if task != "regression" and name in PER_CLASS:
            present = {row["name"] for row in score["by_class"] if row[PER_CLASS[name]] is not None}
            true = np.mean([row[PER_CLASS[name]] for row in truth["by_class"] if row["name"] in present])
        low, high = score[f"{name}_interval"]
        return low <= true <= high

    scores = [figures(design[0]) for _ in range(trials)]
    return {
        name: np.mean([covers(each, name) for each in scores if each[f"{name}_interval"]]) for name in FIGURES[task]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    for task, names in FIGURES.items():
        settings = product(FREQUENCIES.values(), (1.5, 3.0), DESIGNS)
        found = [coverage(task, *setting, trials) for setting in settings]
        for name in names:
            shares = [each[name] for each in found]
            print(f"{task}, {name}: {np.mean(shares):.1%} on average, and at least {min(shares):.1%}")


if __name__ == "__main__":
    main()
