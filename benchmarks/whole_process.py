"""The wall time and the peak memory of a command. The memory needs Linux."""

import json
import os
import subprocess
import sys
import time


def seconds_and_megabytes(*command: object) -> tuple[float, float]:
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def timed_training(data: object, *flags: object, launcher: tuple[str, ...] = ()) -> tuple[dict, float]:
    """The result of `plainnet train`, and the seconds that the whole command took."""
    command = [sys.executable, *launcher, "-m", "plainnet", "train", data, "--json", *flags]
    started = time.perf_counter()
    printed = subprocess.check_output(list(map(str, command)))
    return json.loads(printed), time.perf_counter() - started
