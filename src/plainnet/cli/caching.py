"""`plainnet cache`."""

import json
from collections import defaultdict

from plainnet import cache
from plainnet.data.known import ALEXNET_WEIGHTS, DISTS_WEIGHTS, DOWNLOADS, LPIPS_WEIGHTS
from plainnet.files import PARTIAL_SUFFIX
from plainnet.terminal import file_size, printable, say, warn


def show_cache(clear: bool, as_json: bool) -> None:
    cache.tidy()
    if clear:
        gone = [entry for entry in _entries() if cache.discard(entry.path)]
        say(f"Removed {file_size(sum(entry.size for entry in gone))}.")
    entries = _entries()
    folder = cache.cache_folder()
    if clear and entries:
        warn("What is left is in use by another command, or cannot be removed.")
    total = sum(entry.size for entry in entries)
    if as_json:
        listed = [{"kind": e.kind, "path": str(e.path), "bytes": e.size, "source": e.source} for e in entries]
        print(json.dumps({"folder": str(folder), "bytes": total, "limit": cache.size_limit(), "entries": listed}))
        return
    sizes: dict[str, int] = defaultdict(int)
    for entry in entries:
        name = f"{entry.kind} of {entry.source}" if entry.kind == cache.STORES and entry.source else entry.kind
        sizes[name] += entry.size
    print(printable(f"{folder} holds {file_size(total)}"))
    for name, size in sizes.items():
        print(printable(f"{file_size(size):>11}  {name}"))
    say("The VGGs' public weights are in Hugging Face's cache, which other programs share. `hf cache` manages that.")


def _entries() -> list[cache.Entry]:
    root = cache.cache_folder()
    downloads: list[cache.Entry] = []
    places = {name: (f"data/{name}/", download) for name, download in DOWNLOADS.items()}
    places |= {"alexnet": ("weights/", ALEXNET_WEIGHTS), "lpips": ("weights/lpips-", LPIPS_WEIGHTS)}
    places["dists"] = "weights/dists-", DISTS_WEIGHTS
    for name, (prefix, download) in places.items():
        files = [file for source in download.sources() for file in source.files]
        paths = [root / (prefix + file + end) for file in files for end in ("", PARTIAL_SUFFIX, ".lock")]
        downloads += cache.describe(f"download of {name}", paths)
    return downloads + cache.remade_entries()
