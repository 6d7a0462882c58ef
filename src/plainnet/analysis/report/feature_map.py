"""A map on which images with alike features lie together, by t-SNE."""

import numpy as np
import torch
from torch import Tensor

from plainnet.analysis.report import figures
from plainnet.analysis.scoring import Outcomes
from plainnet.model import Model
from plainnet.model.infer import Named
from plainnet.nets.summary import summarise
from plainnet.options import Runtime
from plainnet.terminal import muted

MOST_IMAGES_ON_A_MAP = 600
_FEWEST_IMAGES = 10
_MOST_WORK = 1e12  # multiply-adds, for features that the run did not leave: 65 images of VGG16
_DIMENSIONS = 30
_STEPS = 300


def features_of(model: Model, outcomes: Outcomes, runtime: Runtime) -> tuple[np.ndarray, Tensor]:
    """Some of the scored rows, and what the head takes for each."""
    work = summarise(model.net.describe(), model.preprocessing.size).multiply_adds
    rows = outcomes.rows[figures.spread(len(outcomes.rows), min(MOST_IMAGES_ON_A_MAP, max(40, int(_MOST_WORK / work))))]
    images = [Named(image, True, row) for row, image in zip(rows, outcomes.dataset.select(rows), strict=True)]
    layer = model.net.last_hidden()
    with muted(True):  # a lost image has been named already
        batches = list(model.feature_batches(images, [layer], None, runtime))
    rows = np.array([image.row for batch, _ in batches for image in batch])
    return rows, torch.from_numpy(np.concatenate([found[layer] for _, found in batches])).flatten(1)


def places(features: Tensor) -> np.ndarray | None:
    """(images, 2). None for too few different images."""
    from sklearn.manifold import TSNE

    centred = (features - features.mean(0)).double()
    if len(centred.unique(dim=0)) < _FEWEST_IMAGES:
        return None
    variances, directions = torch.linalg.eigh(centred @ centred.T)
    principal = (directions * (variances / variances[-1]).clamp(min=0).sqrt()).flip(1)[:, :_DIMENSIONS].float().numpy()
    start = 1e-4 * principal[:, :2] / principal[:, 0].std()
    method = TSNE(perplexity=min(30, len(features) // 4), init=start, max_iter=_STEPS, angle=0.8, random_state=0)
    return method.fit_transform(principal)
