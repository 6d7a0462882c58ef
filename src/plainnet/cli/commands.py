"""The commands and their options."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import plainnet
from plainnet.cli import output
from plainnet.data.known import NAMES
from plainnet.nets.architectures import ARCHITECTURES

app = typer.Typer(
    help=plainnet.__doc__,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

DATA_HELP = f"A folder, an archive, or one of: {', '.join(NAMES)}."
DEVICE = Option(metavar="NAME", help="auto, cpu, cuda or mps.")
PRECISION = Option(metavar="NAME", help="exact (float32) or fast.")
ModelSource = Annotated[str, Argument(metavar="MODEL", help="A run folder or a model file.")]
Threads = Annotated[int | None, Option(metavar="N", help="CPU threads. By default, the cores available.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


@app.command()
def train(
    data: Annotated[str, Argument(metavar="DATA", help=DATA_HELP)],
    arch: Annotated[
        str | None, Option(metavar="NAME", help=f"{', '.join(ARCHITECTURES)}. By default, chosen from the data.")
    ] = None,
    recipe: Annotated[str, Option(metavar="NAME", help="tuned or classic.")] = "tuned",
    epochs: Annotated[int | None, Option(metavar="N", help="By default, the recipe's.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Decides the splits, the first weights and the batches.")] = 0,
    out: Annotated[Path | None, Option(metavar="RUN", help="The run folder. By default, a new one in runs/.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="By default, the recipe's.")] = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="By default, the recipe's.")] = None,
    mirror: Annotated[
        bool | None, Option(help="Mirror training images. By default, only CIFAR and Fashion-MNIST.")
    ] = None,
    validation: Annotated[
        float | None, Option(metavar="SHARE", help="The share of the training images to hold out for validation.")
    ] = None,
    device: Annotated[str, DEVICE] = "auto",
    precision: Annotated[str, PRECISION] = "fast",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Train a network, then score it once on held-out images."""
    model = plainnet.train(
        data,
        arch=arch,
        recipe=recipe,
        epochs=epochs,
        seed=seed,
        out=out,
        batch_size=batch_size,
        learning_rate=learning_rate,
        mirror=mirror,
        validation=validation,
        device=device,
        precision=precision,
        threads=threads,
    )
    output.show_run(model, as_json)


@app.command()
def resume(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")],
    data: Annotated[str | None, Option("--data", metavar="DATA", help="Where the data is, if it has moved.")] = None,
    device: Annotated[str | None, DEVICE] = None,
    precision: Annotated[str | None, PRECISION] = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Carry a stopped run on from its last whole epoch, with the settings that it began with."""
    output.show_run(plainnet.resume(run, data=data, device=device, precision=precision, threads=threads), as_json)


@app.command()
def evaluate(
    model: ModelSource,
    data: Annotated[str, Option("--data", metavar="DATA", help=DATA_HELP)],
    split: Annotated[
        str | None, Option(metavar="NAME", help="train, validation, test or all. By default, the held-out images.")
    ] = None,
    device: Annotated[str, DEVICE] = "auto",
    precision: Annotated[str, PRECISION] = "exact",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Measure a model's top-1 and top-5 accuracy."""
    score = plainnet.evaluate(model, data, split=split, device=device, precision=precision, threads=threads)
    output.show_score(score, as_json)


@app.command()
def predict(
    model: ModelSource,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Images, or folders of them.")],
    top: Annotated[int, Option(metavar="K", help="How many classes to give for each image.")] = 5,
    out: Annotated[Path | None, Option(metavar="FILE.csv", help="Write a table with a row for each image.")] = None,
    device: Annotated[str, DEVICE] = "auto",
    precision: Annotated[str, PRECISION] = "exact",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Name the likeliest classes of each image."""
    predictions = plainnet.load(model, device).predictions(paths, top, precision, threads)
    output.show_predictions(predictions, out, as_json)
