"""Where downloads and compiled kernels are kept."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("PLAINNET_CACHE") or platformdirs.user_cache_dir("plainnet")).expanduser()
