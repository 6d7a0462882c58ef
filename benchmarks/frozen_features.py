"""The pooled head beside other frozen networks, on the same folds and under the same ridge regression.

    python benchmarks/frozen_features.py DATA [--label COLUMN] [--task NAME] [--nets pooled resnet50 dinov2]
    python benchmarks/frozen_features.py path/to/101_ObjectCategories --caltech

Scores are means over three draws of the folds. `--caltech` follows the VGG paper's appendix B instead: three draws of
30 images a class to train on, and up to 50 to test on. The peers need timm and transformers. All see whole images at
224 pixels.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
import torch

import plainnet
from plainnet.data.reading import Reading
from plainnet.data.sources import locate, read_dataset
from plainnet.data.splits import FOLDS, make_folds
from plainnet.nets.taps import Output
from plainnet.tasks import TASKS, intervals
from plainnet.training.ridge import Ridge

DRAWS = 3


def pooled():
    net = plainnet.build("vgg16", head="pooled").eval()
    net.features.load_state_dict(plainnet.load("vgg16").net.features.state_dict())
    return plainnet.accelerate(Output(net, "pooled"), "fast", frozen=True), net.describe()


def resnet50():
    import timm

    return timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).eval(), []


def dinov2():
    from transformers import AutoModel

    net = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    return lambda images: net(images).pooler_output, []


def papers_split(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    shuffled = [random.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    return np.concatenate([rows[:30] for rows in shuffled]), np.concatenate([rows[30:80] for rows in shuffled])


def main() -> None:
    nets = {net.__name__: net for net in (pooled, resnet50, dinov2)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--label")
    parser.add_argument("--task")
    parser.add_argument("--nets", nargs="+", choices=nets, default=["pooled"])
    parser.add_argument("--caltech", action="store_true")
    options = parser.parse_args()
    reading = Reading(label=options.label, task=options.task, group="none" if options.caltech else None)
    dataset = read_dataset(locate(options.data), reading)
    task = TASKS[dataset.task]
    figure = "balanced_top1" if dataset.task == "classes" else task.headline
    everything = np.arange(len(dataset.images))
    targets = task.encode(
        dataset, everything, lambda names: list(map(dataset.classes.index, names)), len(dataset.classes)
    )
    splits = [papers_split(dataset.labels, seed) for seed in range(DRAWS)] if options.caltech else []
    used = np.unique(np.concatenate([rows for split in splits for rows in split])) if splits else everything
    preprocessing = replace(plainnet.load("vgg16").preprocessing, scales=None, levels=dataset.levels())

    def fitted(features, layers, rows):
        loss = task.Loss(targets[rows], len(dataset.classes), task.is_uneven(dataset, rows), torch.device("cpu"))
        return Ridge(features[rows], layers, targets[rows], loss, dataset.units[rows], dataset.strata[rows]), loss

    def scored(features, layers, seed):
        if splits:
            train, rows = splits[seed]
            ridge, loss = fitted(features, layers, train)
            ridge.write(ridge.fit(), head := torch.nn.Linear(features.shape[1], len(dataset.classes)))
            logits = head(features[rows])
        else:
            ridge, loss = fitted(features, layers, everything)
            folds = make_folds(dataset, everything, FOLDS, seed)
            held = [np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)]
            logits = torch.cat([ridge.logits(ridge.fit(own), own) for own in held])
            rows = np.concatenate(held)
        outputs = task.activate(logits * loss.scale + loss.shift).numpy()
        groups = intervals.numbered(dataset.units[rows])
        return task.score(outputs, targets[rows].numpy(), groups, dataset.classes, 0.95)[figure]

    for name in options.nets:
        net, layers = nets[name]()
        started = time.perf_counter()
        with torch.no_grad():
            parts = np.split(used, range(16, len(used), 16))
            found = torch.cat(
                [net(preprocessing.normalise(preprocessing.pixels(dataset.select(rows)))) for rows in parts]
            )
            each = 1000 * (time.perf_counter() - started) / len(used)
            features = torch.zeros(len(everything), found.shape[1]).index_copy_(0, torch.from_numpy(used), found)
            scores = [scored(features, layers, seed) for seed in range(DRAWS)]
        print(
            f"{name}: {figure} {np.mean(scores):.1%} (sd {np.std(scores, ddof=1):.1%}), {each:.0f} ms an image",
            flush=True,
        )


if __name__ == "__main__":
    main()
