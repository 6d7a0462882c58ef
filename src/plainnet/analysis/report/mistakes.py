"""The images that a model gets most wrong, each with its Grad-CAM."""

from typing import Any

import numpy as np
import torch

from plainnet.analysis.gradcam import explain_batch
from plainnet.analysis.report import figures
from plainnet.analysis.scoring import Outcomes, worst_first
from plainnet.model import Model
from plainnet.options import Runtime

_SHOWN = 12


def worst_mistakes(model: Model, outcomes: Outcomes, explained: np.ndarray, runtime: Runtime) -> list[dict[str, Any]]:
    """No more than one from a group. `explained` has, for each image, the output whose evidence is drawn."""
    task = model.task
    dataset = outcomes.dataset
    wrong = worst_first(task, outcomes.outputs, outcomes.targets)
    worst = wrong[np.sort(np.unique(dataset.units[outcomes.rows[wrong]], return_index=True)[1])[:_SHOWN]]
    is_there, pixels = figures.views(model.preprocessing, dataset, outcomes.rows[worst])
    if not (worst := worst[is_there]).size:
        return []
    labels = torch.from_numpy(explained[worst])
    explanations = explain_batch(model, pixels[is_there], labels, None, runtime)
    groups = dataset.unit_names(outcomes.rows[worst])
    return [
        {
            "name": dataset.names[outcomes.rows[index]],
            "group": group,
            "label": task.describe(outcomes.targets[index], model.classes),
            "predicted": task.describe(decided, model.classes),
            "explained": explanation.label,
            "output": outcomes.outputs[index, explanation.index],
            "layer": explanation.layer,
            "picture": figures.embed(explanation.picture(), "JPEG"),
        }
        for index, group, decided, explanation in zip(
            worst, groups, task.decide(outcomes.outputs[worst]), explanations, strict=True
        )
    ]
