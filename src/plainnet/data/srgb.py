"""Any 8-bit image to opaque sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms


def to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    opacity = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        opacity = image.getchannel("A")
        image = image.convert(image.mode[:-1])
        if not opacity.getbbox() and np.ptp(np.asarray(image), axis=(0, 1)).any():  # a writer left the band at zero
            opacity = None
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _transform_to_srgb(profile, image.mode)):
        image = transform.apply(image)
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image if opacity is None else Image.composite(image, Image.new("RGB", image.size, "white"), opacity)


@lru_cache(maxsize=16)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is broken or made for other channels, which viewers ignore too, and for sRGB itself."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # Applying a profile takes longer than decoding, and the commonest ones only round.
    return None if mode == "RGB" and _largest_change(transform) <= 1 else transform


def _largest_change(transform: ImageCms.ImageCmsTransform) -> int:
    colours = 15 * np.indices((18, 18, 18)).reshape(3, 1, -1).T
    return abs(np.asarray(transform.apply(Image.fromarray(colours.astype(np.uint8)))) - colours).max()
