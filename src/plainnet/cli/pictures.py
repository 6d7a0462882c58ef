"""Where `explain` draws each image."""

import os
from pathlib import Path

from plainnet.errors import PlainnetError
from plainnet.files import user_path
from plainnet.model.infer import Named
from plainnet.outputs import check_replaceable, output_path

_ENDING = ".gradcam.png"


def picture_files(images: list[Named], out: Path | None) -> dict[str | None, Path]:
    """By each image's path. Several are laid out as their own folders are. All are checked before any is drawn."""
    if None in (paths := [image.path for image in images]):
        raise PlainnetError("explain needs image files, to name its pictures after. For arrays, use plainnet.explain.")
    sources = [user_path(str(path)).resolve() for path in paths]
    if len(images) == 1 and not images[0].in_folder:
        picture = user_path(out or Path(str(paths[0])).stem + _ENDING)
        if picture.exists() and picture.samefile(sources[0]):
            raise PlainnetError(f"--out would replace the image {paths[0]}. Choose another name.")
        return {paths[0]: output_path(picture, ".png", "--out")}
    folder = user_path(out or "gradcam")
    if folder.suffix.lower() == ".png" or folder.is_file():
        raise PlainnetError(f"For several images --out must be a folder, not {folder}.")
    # Without their drives, which may differ.
    rooted = [Path(*source.parts[1:]) for source in sources]
    shared = os.path.commonpath([each.parent for each in rooted])
    files = {path: folder / f"{each.relative_to(shared)}{_ENDING}" for path, each in zip(paths, rooted, strict=True)}
    for file in files.values():
        check_replaceable(file, ".png")
    return files
