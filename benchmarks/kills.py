"""Kill runs at random moments after their folders appear, resume them, and compare them with an unbroken run.

python benchmarks/kills.py [--kills 20] [train's flags ...]
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import plainnet

SMALL_RUN = ["--arch", "alexnet_cifar", "--width", "0.125", "--epochs", "4"]


def start(run: Path, flags: list[str]) -> subprocess.Popen:
    """Returns once the folder is there."""
    command = [sys.executable, "-m", "plainnet", "train", "digits", "--device", "cpu", "--out", run, *flags]
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while job.poll() is None and not run.exists():
        time.sleep(0.001)
    return job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    options, flags = parser.parse_known_args()
    moments = random.Random(0)
    same = 0
    with tempfile.TemporaryDirectory() as scratch:
        job = start(whole := Path(scratch, "whole"), flags or SMALL_RUN)
        started = time.time()
        job.wait()
        length = (whole / "result.json").stat().st_mtime - started
        expected = (whole / "model.safetensors").read_bytes()
        for index in range(options.kills):
            job = start(run := Path(scratch, str(index)), flags or SMALL_RUN)
            time.sleep(moment := moments.uniform(0, length))
            job.kill()
            job.wait()
            left = len(list(run.iterdir()))
            same += (is_same := (plainnet.resume(run, quiet=True).run / "model.safetensors").read_bytes() == expected)
            print(f"Killed at {moment:.2f} of {length:.2f} s, with {left} files: {'same' if is_same else 'DIFFERENT'}")
    print(f"{same} of {options.kills} ended in the unbroken run's model file, byte for byte")
    sys.exit(same != options.kills)


if __name__ == "__main__":
    main()
