"""plainnet against its peers, side by side. Linux; compiled PyTorch needs a C++ compiler.

    python benchmarks/peers path/to/photos [--cells NAME ...] [--chart FILE.svg]

The first run installs the peers and plainnet into WORK/venv (several GB). Each peer takes turns with plainnet, and
each ratio is the median of those turns'. Results are kept in WORK, so a stopped run goes on; delete a cell's .json
file to measure it again.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from cells import CELLS, OURS, peers_for
from results import draw_chart, print_cell, print_summary

HERE = Path(__file__).parent


class Contestant:
    def __init__(self, python: Path, name: str, cell: str, folder: Path, stack: ExitStack) -> None:
        started = time.perf_counter()
        log = stack.enter_context((folder / "log.txt").open("a"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True, "bufsize": 1}
        self.process = stack.enter_context(subprocess.Popen([python, HERE / "runners.py", name, cell, folder], **pipes))
        if not (answer := self.process.stdout.readline()):
            sys.exit(f"{name} failed on {cell}. See {log.name}.")
        self.facts = {"error": json.loads(answer), "start_up": time.perf_counter() - started}

    def take_turn(self) -> float:
        time.sleep(0.05)  # for the last contestant's threads to stop spinning
        print(file=self.process.stdin)
        seconds, self.facts["megabytes"] = json.loads(self.process.stdout.readline())
        return seconds


def measure(python: Path, cell: str, folder: Path, turns: int, without: list[str]) -> dict[str, dict]:
    results = {}
    our_times = {name: [] for name in OURS}
    with ExitStack() as stack:
        ours = {name: Contestant(python, name, cell, folder, stack) for name in OURS}
        for name in (peer for peer in peers_for(CELLS[cell]) if set(without).isdisjoint(peer.split())):
            rivals = OURS if name.endswith("float32") else OURS[1:]
            with ExitStack() as own_stack:
                peer = Contestant(python, name, cell, folder, own_stack)
                rounds = [(peer.take_turn(), {each: ours[each].take_turn() for each in rivals}) for _ in range(turns)]
            ratios = {rival: [theirs / mine[rival] for theirs, mine in rounds] for rival in rivals}
            results[name] = {**peer.facts, "seconds": statistics.median(each[0] for each in rounds), "ratios": ratios}
            for rival in rivals:
                our_times[rival] += [mine[rival] for _, mine in rounds]
        return {name: {**ours[name].facts, "seconds": statistics.median(our_times[name])} for name in OURS} | results


def install(venv: Path) -> Path:
    python = venv / "bin" / "python"
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        packages = ["-r", HERE / "requirements.txt", "-e", HERE.parents[1]]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (venv / "installed").touch()
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", help="a folder of photos, for the inference cells")
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--work", type=Path, default=Path(".peers"))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--without", nargs="+", default=[], help="leave out peers with these words, such as bf16")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()

    work = options.work.absolute()
    results = {}
    python = install(work / "venv")
    for cell in options.cells:
        folder = work / CELLS[cell].network
        record = work / f"{cell}.json"
        folder.mkdir(exist_ok=True)
        if CELLS[cell].task == "inference" and not (folder / "expected.npy").exists():
            with (folder / "log.txt").open("a") as log:
                command = [python, HERE / "convert.py", CELLS[cell].network, options.photos, folder]
                subprocess.run(command, check=True, stdout=log, stderr=log)
        if not record.exists():
            with ExitStack() as stack:  # so that compiling the kernels, which happens once, is not in the start-up
                for name in OURS:
                    Contestant(python, name, cell, folder, stack)
            record.write_text(json.dumps(measure(python, cell, folder, options.turns, options.without)))
        results[cell] = json.loads(record.read_text())
        print_cell(cell, results[cell])
    print_summary(results)
    if options.chart:
        draw_chart(results, options.chart)


main()
