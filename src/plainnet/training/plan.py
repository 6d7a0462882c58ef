"""Turn what the user asked for into a run's settings, filling in each default from the data and the network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version

from plainnet.data.dataset import Dataset
from plainnet.data.known import are_characters, mirroring_is_harmless
from plainnet.data.preprocessing import Preprocessing
from plainnet.engine import PRECISIONS
from plainnet.errors import PlainnetError, check_choice
from plainnet.model import Model
from plainnet.nets.architectures import LARGEST_SMALL_INPUT, find_architecture
from plainnet.nets.layers import unroll
from plainnet.nets.options import Options, vary
from plainnet.nets.summary import summarise
from plainnet.training.recipes import RECIPE_NAMES, adapt_recipe, choose_recipe
from plainnet.training.settings import Settings, check_seed
from plainnet.training.transfer import check_transfer

_FEWEST_IMAGES_FOR_VGG16 = 10_000
_ACTIVATION_BYTES_PER_PASS = 3 << 30


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `train`, checked as far as they can be without the data."""

    data: str
    arch: str | None
    options: Options
    weights: str | None
    recipe: str
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    mirror: bool | None
    scale: int | Sequence[int] | None
    seed: int
    device: str
    precision: str
    threads: int

    def __post_init__(self) -> None:
        check_choice("recipe", self.recipe, RECIPE_NAMES)
        check_choice("precision", self.precision, PRECISIONS)
        check_seed(self.seed)
        if self.arch is not None:
            unroll(vary(self.arch, self.options), 1)  # refuses a network that cannot be built


def plan_run(request: Request, dataset: Dataset, images: int, start: Model | None) -> Settings:
    """The settings for training on `images` of the data set. Its mean and deviation are left to be measured."""
    arch, options = request.arch, request.options
    if start is not None:
        arch, options = arch or start.architecture, replace(start.options, **options.given())
        check_transfer(start, arch, vary(arch, options))
    arch = arch or ("vgg16_cifar" if images >= _FEWEST_IMAGES_FOR_VGG16 else "vgg11_cifar")
    architecture, mirror = vary(arch, options), request.mirror
    if mirror is None:  # asking for a paper's recipe is asking for its mirrors
        as_in_the_paper = request.recipe == "paper" and not are_characters(dataset.classes)
        mirror = as_in_the_paper or mirroring_is_harmless(dataset.classes)
    recipe = choose_recipe(request.recipe, architecture, from_weights=start is not None)
    recipe = adapt_recipe(
        recipe, images, architecture.size, mirror, request.epochs, request.batch_size, request.learning_rate
    )
    preprocessing = Preprocessing(size=architecture.size, scales=_scales(request, arch, architecture.size, start))
    if start is not None:
        preprocessing = replace(preprocessing, mean=start.preprocessing.mean, std=start.preprocessing.std)
    activation_bytes = summarise(architecture, len(dataset.classes)).activation_bytes
    return Settings(
        data=request.data,
        data_fingerprint=dataset.fingerprint(),
        architecture=arch,
        options=options,
        weights=request.weights,
        recipe_name=request.recipe,
        recipe=recipe,
        preprocessing=preprocessing,
        images_per_pass=math.ceil(_ACTIVATION_BYTES_PER_PASS / activation_bytes),
        seed=request.seed,
        device=request.device,
        precision=request.precision,
        threads=request.threads,
        versions={package: version(package) for package in ("plainnet", "torch", "numba", "numpy")},
    )


def _scales(request: Request, arch: str, size: int, start: Model | None) -> tuple[int, int] | None:
    if request.scale is not None:
        scales = [request.scale] if isinstance(request.scale, int) else list(request.scale)
        if len(scales) not in (1, 2):
            raise PlainnetError(f"scale must be one short side, or the two ends of a range, not {request.scale}.")
        return scales[0], scales[-1]
    if start is not None and start.preprocessing.size == size and start.preprocessing.scales is not None:
        return start.preprocessing.scales
    if request.recipe == "paper" and size > LARGEST_SMALL_INPUT:
        scale = round(256 * size / max(224, find_architecture(arch).size))
        return scale, scale
    return None
