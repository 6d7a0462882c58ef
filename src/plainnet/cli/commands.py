"""The commands. Flags that several of them share are in `options`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import plainnet
from plainnet.cli import options as flags
from plainnet.cli import output, tables
from plainnet.cli.caching import show_cache
from plainnet.cli.options import numbers
from plainnet.cli.varying import read_comparison
from plainnet.errors import PlainnetError, check_choice
from plainnet.files import user_path
from plainnet.nets.architectures import ARCHITECTURES
from plainnet.nets.options import Options, vary
from plainnet.nets.summary import summarise
from plainnet.outputs import output_path

app = typer.Typer(
    help=plainnet.__doc__,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _load(arguments: Mapping[str, Any]) -> "plainnet.Model":
    """The MODEL among a command's arguments."""
    model = plainnet.load(arguments["model"], arguments.get("device", "cpu"), **flags.checkpoint_options(arguments))
    return replace(model, single_use=True)


@app.command()
def train(
    data: Annotated[str, Argument(metavar="DATA", help=flags.DATA_HELP)],
    arch: Annotated[
        str | None, Option(metavar="NAME", help="See `plainnet summary`. By default, chosen for you.")
    ] = None,
    weights: Annotated[str | None, Option(metavar="MODEL", help="Start from this model, or a shallower one.")] = None,
    head_only: Annotated[
        bool, Option("--head-only", help="Quick: fit only the last layer, on cached features.")
    ] = False,
    train_from: Annotated[str | None, Option(metavar="LAYER", help="Fine-tune from this convolution on.")] = None,
    recipe: Annotated[str, Option(metavar="NAME", help="tuned, classic or paper.")] = "tuned",
    epochs: Annotated[int | None, Option(metavar="N", help="By default, the recipe's.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Decides the splits, the first weights and the batches.")] = 0,
    out: Annotated[Path | None, Option(metavar="RUN", help="The run folder. By default, a new one in runs/.")] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="By default, the recipe's.")] = None,
    images_per_pass: flags.ImagesPerPass = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="By default, the recipe's.")] = None,
    mirror: Annotated[bool | None, Option(help="Mirror training images. By default, only where harmless.")] = None,
    symmetric: Annotated[
        bool | None, Option(help="Tie each filter to a mirrored twin. By default, in mirrored runs that allow it.")
    ] = None,
    shift: Annotated[int | None, Option(metavar="PIXELS", help="Augmentation: move whole images this far.")] = None,
    cutout: Annotated[int | None, Option(metavar="PIXELS", help="Augmentation: hide a square of this side.")] = None,
    colour_noise: Annotated[float | None, Option(metavar="SIZE", help="Augmentation: AlexNet's, which is 0.1.")] = None,
    colour_jitter: Annotated[
        float | None, Option(metavar="SHARE", help="Augmentation: vary brightness, contrast and saturation.")
    ] = None,
    balance: Annotated[bool | None, Option(help="Treat classes as equally common. By default, if uneven.")] = None,
    fit: Annotated[str | None, Option(metavar="NAME", help="crop, pad or stretch. By default, by the shapes.")] = None,
    scale: Annotated[
        str | None, Option(metavar="S[,S]", help="Train on crops of images with this short side, or one in this range.")
    ] = None,
    validation: Annotated[
        float | None, Option(metavar="SHARE", help="The share of the training images to hold out for validation.")
    ] = None,
    train_images: Annotated[
        int | None, Option(metavar="N", help="Train on only so many, drawn class by class.")
    ] = None,
    activation: flags.Activation = None,
    lrn: flags.Lrn = None,
    pooling: flags.Pooling = None,
    dropout: flags.Dropout = None,
    batch_norm: flags.BatchNorm = None,
    width: flags.Width = None,
    dense: flags.Dense = None,
    size: flags.Size = None,
    drop_conv: flags.DropConv = None,
    kernel: flags.Kernel = None,
    device: Annotated[str, flags.DEVICE] = "auto",
    precision: Annotated[str, flags.PRECISION] = "fast",
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Train a network, then score it once on held-out images."""
    output.show_run(plainnet.train(data, **flags.training_keywords(locals())), as_json)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def compare(
    context: typer.Context,
    data: Annotated[str, Argument(metavar="DATA", help=flags.DATA_HELP)],
    vary: Annotated[str, Option(metavar="SETTING=A,B", help="Any flag of `train`. The first value is the baseline.")],
    seeds: Annotated[int, Option(metavar="N", help="Runs of each value.")] = 3,
    out: Annotated[Path | None, Option(metavar="FOLDER", help="For the table and plot. By default, in runs/.")] = None,
    arms: Annotated[Path, Option(metavar="FOLDER", help="Where the runs are kept and shared.")] = Path("runs/arms"),
    as_json: flags.Json = False,
) -> None:
    """Train each value of one setting on the same seeds. Flags of `train` after DATA apply to all."""
    setting, values, others = read_comparison(typer.main.get_group(app).commands["train"], vary, context.args)
    comparison = plainnet.compare(data, setting, values, seeds=seeds, out=out, arms=arms, **others)
    tables.show_comparison(comparison, as_json)


@app.command()
def resume(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")],
    data: Annotated[str | None, Option("--data", metavar="DATA", help="Where the data is, if it has moved.")] = None,
    images_per_pass: flags.ImagesPerPass = None,
    device: Annotated[str | None, flags.DEVICE] = None,
    precision: Annotated[str | None, flags.PRECISION] = None,
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Carry a stopped run on from where it was last saved."""
    model = plainnet.resume(
        run, data=data, images_per_pass=images_per_pass, device=device, precision=precision, threads=threads
    )
    output.show_run(model, as_json)


@app.command()
def evaluate(
    models: Annotated[list[str], Argument(metavar="MODEL...", help=f"{flags.MODEL_HELP} Several make an ensemble.")],
    data: Annotated[str, Option("--data", metavar="DATA", help=flags.DATA_HELP)],
    split: Annotated[
        str | None, Option(metavar="NAME", help="train, validation, test or all. By default, the held-out images.")
    ] = None,
    protocol: Annotated[str, Option(metavar="NAME", help="center, flip, ten-crop, dense or multi-crop.")] = "center",
    scales: Annotated[
        str | None, Option(metavar="Q,Q,...", help="Short sides to test at, or `paper` for VGG's three.")
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a report, and a table beside it.")] = None,
    arch: flags.CheckpointArch = None,
    classes: flags.Classes = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    device: Annotated[str, flags.DEVICE] = "auto",
    precision: Annotated[str, flags.PRECISION] = "exact",
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Measure accuracy on images that the model has not trained on."""
    stated, sides = flags.checkpoint_options(locals()), "paper" if scales == "paper" else numbers("scales", scales, int)
    loaded = [plainnet.load(model, device, **stated) for model in models]
    score = plainnet.evaluate(
        loaded, data, split=split, protocol=protocol, scales=sides, report=report, precision=precision, threads=threads
    )
    output.show_score(score, as_json)


@app.command()
def predict(
    model: Annotated[str, Argument(metavar="MODEL", help=flags.MODEL_HELP)],
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Images, or folders of them.")],
    top: Annotated[int, Option(metavar="K", help="How many classes to give for each image.")] = 5,
    out: Annotated[Path | None, Option(metavar="FILE.csv", help="Write a table with a row for each image.")] = None,
    arch: flags.CheckpointArch = None,
    classes: flags.Classes = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    device: Annotated[str, flags.DEVICE] = "auto",
    precision: Annotated[str, flags.PRECISION] = "exact",
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Name the likeliest classes of each image."""
    from plainnet.processes import team

    table = None if out is None or team().rank else output_path(out, ".csv", "--out")
    loaded = _load(locals())
    output.show_predictions(loaded.predictions(paths, top, precision, threads), table, as_json)


@app.command()
def explain(
    model: Annotated[str, Argument(metavar="MODEL", help=flags.MODEL_HELP)],
    image: Annotated[Path, Argument(metavar="IMAGE")],
    label: Annotated[
        str | None, Option("--class", metavar="NAME", help="A name, wnid or index. By default, the likeliest.")
    ] = None,
    layer: Annotated[str | None, Option(metavar="NAME", help="Such as relu4_3. By default, a late one.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE.png", help="By default, IMAGE's name with .gradcam.png.")] = None,
    arch: flags.CheckpointArch = None,
    classes: flags.Classes = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    device: Annotated[str, flags.DEVICE] = "auto",
    precision: Annotated[str, flags.PRECISION] = "exact",
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Draw where the evidence for a class lies, by Grad-CAM."""
    picture = user_path(out or f"{image.stem}.gradcam.png")
    if picture.exists() and user_path(image).exists() and picture.samefile(user_path(image)):
        raise PlainnetError(f"--out would replace the image {image}. Choose another name.")
    output_path(picture, ".png", "--out")
    loaded = _load(locals())
    explanation = plainnet.explain(loaded, image, label=label, layer=layer, precision=precision, threads=threads)
    explanation.save(picture)
    output.show_explanation(explanation, picture, as_json)


@app.command()
def features(
    model: Annotated[str, Argument(metavar="MODEL", help=flags.MODEL_HELP)],
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Images, or folders of them.")],
    layers: Annotated[list[str], Option("--layer", metavar="NAME", help="Such as relu5_3 or fc7. Repeat for more.")],
    out: Annotated[Path, Option(metavar="FOLDER", help="A new folder, for a .npy file a layer and paths.txt.")],
    pool: Annotated[str | None, Option(metavar="NAME", help="mean or max: one value for each map.")] = None,
    arch: flags.CheckpointArch = None,
    classes: flags.Classes = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    device: Annotated[str, flags.DEVICE] = "auto",
    precision: Annotated[str, flags.PRECISION] = "exact",
    threads: flags.Threads = None,
    as_json: flags.Json = False,
) -> None:
    """Save the outputs of named layers."""
    from plainnet.model.feature_files import write_features

    shapes = write_features(_load(locals()), paths, layers, user_path(out), pool, precision, threads)
    output.show_features(shapes, out, as_json)


@app.command()
def export(
    model: Annotated[str, Argument(metavar="MODEL", help=flags.MODEL_HELP)],
    file: Annotated[Path, Argument(metavar="FILE.onnx")],
    arch: flags.CheckpointArch = None,
    classes: flags.Classes = None,
    mean: flags.Mean = None,
    std: flags.Std = None,
    as_json: flags.Json = False,
) -> None:
    """Write an ONNX graph, once ONNX Runtime has been seen to agree with it."""
    output.show_export(file, plainnet.export(_load(locals()), file), as_json)


@app.command()
def summary(
    network: Annotated[
        str | None, Argument(metavar="[ARCH|MODEL]", help="Without one, list the architectures.")
    ] = None,
    arch: flags.CheckpointArch = None,
    activation: flags.Activation = None,
    lrn: flags.Lrn = None,
    pooling: flags.Pooling = None,
    dropout: flags.Dropout = None,
    batch_norm: flags.BatchNorm = None,
    width: flags.Width = None,
    dense: flags.Dense = None,
    size: flags.Size = None,
    drop_conv: flags.DropConv = None,
    kernel: flags.Kernel = None,
    as_json: flags.Json = False,
) -> None:
    """Show each layer's shape, parameters, work and receptive field."""
    changes = flags.network_options(locals())
    if network is None:
        tables.show_architectures(as_json)
        return
    if user_path(network).exists():
        model = plainnet.load(network, arch=arch)
        name, changes, classes = model.architecture, model.options.given() | changes, len(model.classes)
    else:
        check_choice("architecture or model", network, ARCHITECTURES)
        name, classes = network, ARCHITECTURES[network].classes
    tables.show_summary(name, summarise(vary(name, Options(**changes)), classes), as_json)


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Remove all of it. It is made again when needed.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Show the downloads, decoded images and kernels that are kept."""
    show_cache(clear, as_json)
