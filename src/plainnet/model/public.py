"""Fetch the public ImageNet weights that torchvision trained."""

import re
from pathlib import Path

from plainnet.cache import cache_folder
from plainnet.data.known import ALEXNET_WEIGHTS
from plainnet.files import PARTIAL_SUFFIX, write_file

_HUB_FILE = "model.safetensors"


def fetch_public_weights(name: str) -> Path:
    if name == "alexnet":
        from plainnet.data.download import fetch

        ((file, checksum),) = ALEXNET_WEIGHTS.files.items()
        return fetch(ALEXNET_WEIGHTS.url + file, checksum, cache_folder() / "weights" / file)
    from huggingface_hub import try_to_load_from_cache

    repository = f"timm/{name}.tv_in1k"
    kept = try_to_load_from_cache(repository, _HUB_FILE)
    return Path(kept) if isinstance(kept, str) else _fetch_from_hub(repository)


def _fetch_from_hub(repository: str) -> Path:
    """Into the hub's cache, laid out as it is where there are no links, so that timm finds it too.

    The hub's own downloader drops its part after a break, and does not check the SHA-256 that it publishes.
    """
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers

    from plainnet.data.download import DownloadError, fetch

    url = hub.hf_hub_url(repository, _HUB_FILE)
    cure = "give its path as the model"
    try:
        published = hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # the hub passes on the errors of whichever HTTP library it uses
        raise DownloadError(url, type(error).__name__, cure) from error
    commit = published.commit_hash or ""
    sha256 = published.etag or ""
    if not (re.fullmatch("[0-9a-f]{40,64}", commit) and re.fullmatch("[0-9a-f]{64}", sha256)):
        raise DownloadError(url, "the server gives no checksum for it", cure)
    folder = Path(hub.constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    path = folder / "snapshots" / commit / _HUB_FILE
    partial = folder / "blobs" / f"{sha256}{PARTIAL_SUFFIX}"
    try:
        fetch(url, f"sha256:{sha256}", path, partial, build_hf_headers())
    except DownloadError as error:
        raise DownloadError(url, error.reason, cure) from error
    (folder / "refs").mkdir(exist_ok=True)
    write_file(folder / "refs" / "main", commit.encode())
    return path
