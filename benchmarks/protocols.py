"""Score a model under each test protocol, and time it.

python benchmarks/protocols.py vgg16 path/to/labels.csv [protocol[:scales] ...]
"""

import argparse
import time

import plainnet

ALL = ["center", "flip", "ten-crop", "dense", "dense:paper", "multi-crop"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("protocols", nargs="*", default=ALL)
    options = parser.parse_args()

    model = plainnet.load(options.model)
    print("| Protocol | Top-1 | Top-5 | Seconds |\n| --- | --- | --- | --- |")
    for entry in options.protocols:
        protocol, _, scales = entry.partition(":")
        started = time.perf_counter()
        score = plainnet.evaluate(model, options.data, protocol=protocol, scales=scales or None, quiet=True)
        top1, top5 = (f"{round(score[key] * score['images'])} ({score[key]:.1%})" for key in ("top1", "top5"))
        print(f"| {entry} | {top1} | {top5} | {time.perf_counter() - started:.0f} |", flush=True)


if __name__ == "__main__":
    main()
