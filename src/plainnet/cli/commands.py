"""The commands."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import plainnet
from plainnet.cli import output, tables
from plainnet.cli.caching import show_cache
from plainnet.cli.options import Checkpoint, Flags, numbers, read_variation, with_flags
from plainnet.data.known import NAMES
from plainnet.data.reading import Reading
from plainnet.errors import check_choice
from plainnet.files import user_path
from plainnet.nets.architectures import ARCHITECTURES
from plainnet.nets.layers import unroll
from plainnet.nets.options import Options, vary
from plainnet.nets.summary import summarise
from plainnet.options import Runtime
from plainnet.outputs import output_path
from plainnet.training.config import Config

DATA_HELP = f"A folder, an archive, a label table, an .npz file, or one of: {', '.join(NAMES)}."
MODEL_HELP = "A run folder, a model file, another tool's checkpoint, or public weights such as vgg16."
Keywords = dict[str, Any]
Data = Annotated[str, Argument(metavar="DATA", help=DATA_HELP)]
ModelName = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Paths = Annotated[list[str], Argument(metavar="PATH...", help="Images, folders of them, or a table or other DATA.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
CheckpointFlags = Annotated[Keywords, Flags(Checkpoint)]
ReadingFlags = Annotated[Keywords, Flags(Reading)]
RuntimeFlags = Annotated[Keywords, Flags(Runtime)]

app = typer.Typer(
    help=plainnet.__doc__,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _load(model: str, checkpoint: Keywords, runtime: Keywords) -> "plainnet.Model":
    """It takes the device out of `runtime`."""
    return replace(plainnet.load(model, runtime.pop("device", "auto"), **checkpoint), single_use=True)


@app.command()
@with_flags
def inspect(
    data: Data,
    reading: ReadingFlags,
    runtime: Annotated[Keywords, Flags(Runtime, "threads")],
    out: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="The sheet of samples. By default, DATA's name with .inspect.html."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the classes, splits and groups that `train` would use, and what is wrong with the data."""
    if out is None and os.access(os.curdir, os.W_OK):
        out = Path(f"{user_path(data).resolve().name}.inspect.html")
    output.show_inspection(plainnet.inspect(data, out=out, **reading, **runtime), out, as_json)


@app.command()
@with_flags
def train(
    data: Data,
    options: Annotated[Keywords, Flags(Config)],
    out: Annotated[Path | None, Option(metavar="RUN", help="The run folder. By default, a new one in runs/.")] = None,
    as_json: Json = False,
) -> None:
    """Train a network, and score it on images that it has not seen."""
    output.show_run(plainnet.train(data, out=out, **options), as_json)


@app.command()
@with_flags
def compare(
    *,
    data: Data,
    vary: Annotated[str, Option(metavar="SETTING=A,B", help="Any flag of `train`. The first value is the baseline.")],
    seeds: Annotated[int, Option(metavar="N", help="Runs of each value.")] = 3,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="For the table and plot. By default, in runs/.")] = None,
    arms: Annotated[Path, Option(metavar="FOLDER", help="Where the runs are kept and shared.")] = Path("runs/arms"),
    options: Annotated[Keywords, Flags(Config)],
    as_json: Json = False,
) -> None:
    """Train each value of one setting on the same seeds. The flags of `train` apply to all."""
    tables.show_comparison(
        plainnet.compare(data, *read_variation(vary), seeds=seeds, out=out, arms=arms, **options), as_json
    )


@app.command()
@with_flags
def resume(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")],
    options: Annotated[Keywords, Flags(Config, "images_per_pass", *Runtime.declarations())],
    data: Annotated[str | None, Option("--data", metavar="DATA", help="Where the data is, if it has moved.")] = None,
    as_json: Json = False,
) -> None:
    """Carry a stopped run on from where it was last saved. Options that are left out stay as the run had them."""
    output.show_run(plainnet.resume(run, data=data, **options), as_json)


@app.command()
@with_flags
def evaluate(
    *,
    models: Annotated[list[str], Argument(metavar="MODEL...", help=f"{MODEL_HELP} Several make an ensemble.")],
    data: Annotated[str, Option("--data", metavar="DATA", help=DATA_HELP)],
    split: Annotated[
        str | None, Option(metavar="NAME", help="train, validation, test, cross-validation, unused or all.")
    ] = None,
    protocol: Annotated[str, Option(metavar="NAME", help="center, flip, ten-crop, dense or multi-crop.")] = "center",
    scales: Annotated[str | None, Option(metavar="Q,Q,...", help="Short sides, or `paper` for VGG's three.")] = None,
    against: Annotated[str | None, Option(metavar="MODEL", help="Another model, for a paired test.")] = None,
    sensitivity: Annotated[float | None, Option(metavar="SHARE", help="For the thresholds. By default, 0.95.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a report, and a table beside it.")] = None,
    reading: ReadingFlags,
    checkpoint: CheckpointFlags,
    runtime: RuntimeFlags,
    as_json: Json = False,
) -> None:
    """Score a model on images that it has not trained on."""
    sides = scales if scales in (None, "paper") else numbers("scales", scales, int)
    loaded = [plainnet.load(model, runtime.get("device", "auto"), **checkpoint) for model in models]
    asked: Keywords = {
        "split": split,
        "protocol": protocol,
        "scales": sides,
        "sensitivity": sensitivity,
        "report": report,
    }
    output.show_score(
        plainnet.evaluate(loaded, data, against=against, **asked, **reading, **runtime), loaded[0].task, as_json
    )


@app.command()
@with_flags
def predict(
    *,
    model: ModelName,
    paths: Paths,
    top: Annotated[int, Option(metavar="K", help="How many classes to give for each image.")] = 5,
    probabilities: Annotated[bool, Option("--probabilities", help="Give every class's too, in their order.")] = False,
    out: Annotated[Path | None, Option(metavar="FILE.csv", help="Write a table with a row for each image.")] = None,
    checkpoint: CheckpointFlags,
    runtime: RuntimeFlags,
    as_json: Json = False,
) -> None:
    """Give the likeliest classes, the tags or the values of each image."""
    from plainnet.processes import world

    table = None if out is None or world().rank else output_path(out, ".csv", "--out")
    loaded = _load(model, checkpoint, runtime)
    output.show_predictions(
        loaded, loaded.predictions(paths, top, probabilities=probabilities, **runtime), table, as_json
    )


@app.command()
@with_flags
def explain(
    *,
    model: ModelName,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Images, or folders of them.")],
    label: Annotated[
        str | None, Option("--class", metavar="NAME", help="A name, wnid or index, if not the likeliest.")
    ] = None,
    layer: Annotated[str | None, Option(metavar="NAME", help="Such as relu4_3. By default, a late one.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.png|FOLDER", help="By default NAME.gradcam.png, or for several, gradcam/.")
    ] = None,
    checkpoint: CheckpointFlags,
    runtime: RuntimeFlags,
    as_json: Json = False,
) -> None:
    """Draw where the evidence for a class lies, by Grad-CAM."""
    from plainnet.analysis.gradcam import explanations
    from plainnet.cli.pictures import picture_files
    from plainnet.model.infer import expand

    images = expand(paths)
    files = picture_files(images, out)
    loaded = _load(model, checkpoint, runtime)
    for explanation in explanations(loaded, images, label, layer, Runtime(**runtime)):
        (picture := files[explanation.path]).parent.mkdir(parents=True, exist_ok=True)
        explanation.save(picture)
        output.show_explanation(explanation, picture, as_json)


@app.command()
@with_flags
def similar(
    *,
    model: ModelName,
    image: Annotated[str, Argument(metavar="IMAGE", help="Or a folder of them.")],
    among: Annotated[str, Option(metavar="PATH", help="A folder, a table or other DATA to search.")],
    top: Annotated[int, Option(metavar="K", help="How many to find.")] = 6,
    out: Annotated[Path | None, Option(metavar="FILE.png", help="Draw each image beside its nearest.")] = None,
    checkpoint: CheckpointFlags,
    runtime: RuntimeFlags,
    as_json: Json = False,
) -> None:
    """Find the images whose last hidden layers are nearest."""
    found = plainnet.similar(_load(model, checkpoint, runtime), image, among, top=top, out=out, **runtime)
    output.show_similar(found if isinstance(found, list) else [found], as_json)


@app.command()
@with_flags
def features(
    *,
    model: ModelName,
    paths: Paths,
    layers: Annotated[list[str], Option("--layer", metavar="NAME", help="Such as relu5_3 or fc7. Repeat for more.")],
    out: Annotated[Path, Option(metavar="FOLDER", help="A new folder, for a .npy file a layer, paths and labels.")],
    pool: Annotated[str | None, Option(metavar="NAME", help="mean or max: one value for each map.")] = None,
    reading: ReadingFlags,
    checkpoint: CheckpointFlags,
    runtime: RuntimeFlags,
    as_json: Json = False,
) -> None:
    """Save the outputs of named layers."""
    from plainnet.model.feature_files import write_features

    loaded = _load(model, checkpoint, runtime)
    shapes = write_features(
        loaded, paths, layers, user_path(out), pool, Runtime(**runtime), Reading(**reading).reading()
    )
    output.show_features(shapes, out, as_json)


@app.command()
@with_flags
def distance(
    *,
    a: Annotated[Path, Argument(metavar="A", help="An image, or a folder of them.")],
    b: Annotated[Path, Argument(metavar="B", help="Another. Two folders' images are paired by name.")],
    metric: Annotated[str, Option(metavar="NAME", help="lpips-vgg, lpips-alex or dists.")] = "lpips-vgg",
    metric_weights: Annotated[Path | None, Option(metavar="FILE", help="The authors' file, if you have it.")] = None,
    backbone: Annotated[str | None, Option(metavar="MODEL", help="The network's ImageNet weights, likewise.")] = None,
    size: Annotated[int | None, Option(metavar="N", help="First bring each image's short side to this.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE.csv", help="Write a table with a row for each pair.")] = None,
    runtime: RuntimeFlags,
    as_json: Json = False,
) -> None:
    """Measure how unlike images look, by LPIPS or DISTS."""
    table = None if out is None else output_path(out, ".csv", "--out")
    pairs = plainnet.distances(a, b, metric=metric, weights=metric_weights, backbone=backbone, size=size, **runtime)
    output.show_distances(metric, pairs, table, as_json)


@app.command()
@with_flags
def export(
    model: ModelName,
    file: Annotated[Path, Argument(metavar="FILE.onnx")],
    checkpoint: CheckpointFlags,
    as_json: Json = False,
) -> None:
    """Write an ONNX graph, once ONNX Runtime has been seen to agree with it."""
    output.show_export(file, plainnet.export(plainnet.load(model, **checkpoint), file), as_json)


@app.command()
@with_flags
def summary(
    *,
    network: Annotated[
        str | None, Argument(metavar="[ARCH|MODEL]", help="Without one, list the architectures.")
    ] = None,
    checkpoint: Annotated[Keywords, Flags(Checkpoint, "arch")],
    changes: Annotated[Keywords, Flags(Options)],
    as_json: Json = False,
) -> None:
    """Show each layer's shape, parameters, work and receptive field."""
    if network is None:
        tables.show_architectures(as_json)
        return
    if user_path(network).exists():
        model = plainnet.load(network, **checkpoint)
        network = model.architecture
        table = vary(network, model.options.changed_by(Options(**changes)))
        layers = model.layers_with(network, Options(**changes), len(model.classes))
    else:
        check_choice("architecture or model", network, ARCHITECTURES)
        table = vary(network, Options(**changes))
        layers = unroll(table, table.classes)
    tables.show_summary(network, summarise(layers, table.size), as_json)


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Remove all of it. It is made again when needed.")] = False,
    as_json: Json = False,
) -> None:
    """Show the downloads, decoded images and kernels that are kept."""
    show_cache(clear, as_json)
