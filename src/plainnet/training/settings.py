"""Everything that decides a run's result, with each default filled in."""

from dataclasses import dataclass

from plainnet.data.preprocessing import Preprocessing
from plainnet.engine import PRECISIONS
from plainnet.errors import PlainnetError, check_choice
from plainnet.nets.options import Options, vary
from plainnet.training.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class Settings:
    data: str
    """A known name or an absolute path."""
    data_fingerprint: str
    architecture: str
    options: Options
    weights: str | None
    """The model that the run started from."""
    recipe_name: str
    recipe: Recipe
    preprocessing: Preprocessing
    images_per_pass: int
    """A larger batch is run in parts, whose gradients add up."""
    seed: int
    device: str
    precision: str
    threads: int
    versions: dict[str, str]
    processes: int = 1
    """How many the run began with. `threads` is for each."""
    scores_test: bool = True
    """False for the runs of a comparison, which are chosen among and so report on validation images."""

    def __post_init__(self) -> None:
        vary(self.architecture, self.options)
        check_choice("precision", self.precision, PRECISIONS)
        check_seed(self.seed)
        if not isinstance(self.images_per_pass, int) or self.images_per_pass < 1:
            raise PlainnetError(f"images_per_pass must be a whole number of at least 1, not {self.images_per_pass}.")
        self.recipe.augmentation.check(self.preprocessing.size)


def check_seed(seed: int) -> None:
    if not isinstance(seed, int) or not 0 <= seed < 2**63:
        raise PlainnetError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed}.")
