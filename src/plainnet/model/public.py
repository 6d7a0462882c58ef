"""Fetch the public ImageNet weights that torchvision trained."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from plainnet.cache import cache_folder
from plainnet.errors import PlainnetError
from plainnet.terminal import say

ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
ALEXNET_CHECKSUM = "sha256:7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02"
_HUB_FILE = "model.safetensors"


def fetch_public_weights(name: str) -> Path:
    if name == "alexnet":
        from plainnet.data.download import fetch

        return fetch(ALEXNET_URL, ALEXNET_CHECKSUM, cache_folder() / "weights" / Path(ALEXNET_URL).name)
    return _fetch_from_hub(f"timm/{name}.tv_in1k")


def _fetch_from_hub(repository: str) -> Path:
    import huggingface_hub as hub

    with suppress(FileNotFoundError):
        return Path(hub.hf_hub_download(repository, _HUB_FILE, local_files_only=True))
    url = hub.hf_hub_url(repository, _HUB_FILE)
    cure = "Try again, or get the file elsewhere and give its path as the model."
    say(f"Downloading {url}")
    try:
        path = Path(hub.hf_hub_download(repository, _HUB_FILE))
    except Exception as error:  # the hub passes on the errors of whichever HTTP library it uses
        raise PlainnetError(f"Could not download {url} ({type(error).__name__}). {cure}") from error
    stored = path.resolve()  # the hub names a stored file by its published SHA-256, but does not check it
    with stored.open("rb") as file:
        intact = (
            not re.fullmatch("[0-9a-f]{64}", stored.name)
            or hashlib.file_digest(file, "sha256").hexdigest() == stored.name
        )
    if not intact:
        path.unlink()
        stored.unlink()
        raise PlainnetError(f"Could not download {url} (its checksum is wrong). {cure}")
    return path
