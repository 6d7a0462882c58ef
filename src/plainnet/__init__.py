"""Train and run AlexNet and VGG quickly, on an ordinary CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from plainnet.errors import PlainnetError

if TYPE_CHECKING:
    from plainnet.analysis.evaluation import evaluate
    from plainnet.analysis.gradcam import explain
    from plainnet.analysis.inspection import inspect
    from plainnet.analysis.perceptual.dists import DISTS
    from plainnet.analysis.perceptual.folders import distances
    from plainnet.analysis.perceptual.loss import PerceptualLoss
    from plainnet.analysis.perceptual.lpips import LPIPS
    from plainnet.analysis.similar import similar
    from plainnet.data.images import read_image
    from plainnet.engine import accelerate
    from plainnet.engine.coverage import coverage
    from plainnet.model import Model, load
    from plainnet.model.export import export
    from plainnet.nets.network import build
    from plainnet.training.experiments import compare
    from plainnet.training.resume import resume
    from plainnet.training.train import train

__all__ = [
    "DISTS",
    "LPIPS",
    "Model",
    "PerceptualLoss",
    "PlainnetError",
    "accelerate",
    "build",
    "compare",
    "coverage",
    "distances",
    "evaluate",
    "explain",
    "export",
    "inspect",
    "load",
    "read_image",
    "resume",
    "similar",
    "train",
]

# Imported on first use, so that `plainnet --help` does not wait for PyTorch.
_HOMES = {
    "DISTS": "analysis.perceptual.dists",
    "LPIPS": "analysis.perceptual.lpips",
    "Model": "model",
    "PerceptualLoss": "analysis.perceptual.loss",
    "accelerate": "engine",
    "build": "nets.network",
    "compare": "training.experiments",
    "coverage": "engine.coverage",
    "distances": "analysis.perceptual.folders",
    "evaluate": "analysis.evaluation",
    "explain": "analysis.gradcam",
    "export": "model.export",
    "inspect": "analysis.inspection",
    "load": "model",
    "read_image": "data.images",
    "resume": "training.resume",
    "similar": "analysis.similar",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'plainnet' has no attribute {name!r}")
    return getattr(import_module(f"plainnet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
