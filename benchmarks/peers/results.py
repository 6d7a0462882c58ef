"""The comparison as Markdown tables and a chart."""

from pathlib import Path
from statistics import median

from cells import CELLS, OURS


def closest_peer(results: dict[str, dict], ours: str) -> tuple[str, list[float]]:
    """The fastest peer that plainnet has to beat, and each turn's ratio. `fast` faces everything down to 16 bits."""
    peers = {name: facts.get("ratios", {}) for name, facts in results.items() if not name.endswith("int8")}
    return min(((name, own[ours]) for name, own in peers.items() if ours in own), key=lambda item: median(item[1]))


def _spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _milliseconds(cell: str, facts: dict) -> str:
    return f"{facts['seconds'] * 1000 / CELLS[cell].batch:.3g}"


def print_cell(cell: str, results: dict[str, dict]) -> None:
    print(f"\n{CELLS[cell].title}\n\n| Runtime | ms an image | Error | Peak MB | Start-up, s | Over plainnet's time |")
    print("| --- " * 6 + "|")
    for name, facts in results.items():
        error = "" if facts["error"] is None else f"{facts['error']:.1e}"
        ratio = ", ".join(f"{_spread(own)} {ours.split()[1]}" for ours, own in facts.get("ratios", {}).items())
        costs = f"{facts['megabytes']:.0f} | {facts['start_up']:.1f}"
        print(f"| {name} | {_milliseconds(cell, facts)} | {error} | {costs} | {ratio} |", flush=True)


def print_summary(results: dict[str, dict]) -> None:
    print(
        "\n| Work | `exact`, ms | Fastest float32 peer | Speed | `fast`, ms | Fastest peer of 16 bits or more | Speed |"
    )
    print("| --- " * 7 + "|")
    for cell, own in results.items():
        columns = []
        for ours in OURS:
            peer, ratios = closest_peer(own, ours)
            columns += [_milliseconds(cell, own[ours]), f"{peer}, {_milliseconds(cell, own[peer])}", _spread(ratios)]
        print(f"| {CELLS[cell].title} | {' | '.join(columns)} |")


def draw_chart(results: dict[str, dict], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams["svg.fonttype"] = "none"
    axes = Figure((8, 0.5 * len(results) + 1), layout="constrained").subplots()
    for ours, offset in zip(OURS, (-0.2, 0.2), strict=True):
        ratios = [median(closest_peer(own, ours)[1]) for own in results.values()]
        bars = axes.barh([row + offset for row in range(len(results))], ratios, 0.38, label=ours.split()[1])
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(results)), [CELLS[cell].title for cell in results])
    axes.set(xlabel="Speed over the fastest peer at the same precision", xmargin=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    axes.figure.savefig(path, metadata={"Date": None})
