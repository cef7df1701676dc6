"""Each contender's time over the floor's, against the token count: one panel for each layer."""

import collections
import math
from pathlib import Path

from matplotlib.figure import Figure

from .results import Report

COLUMNS = 3


def plot(report: Report, path: Path) -> Path | None:
    """None if there is no layer with a floor to draw."""
    panels: dict[str, dict[str, dict[int, float]]] = {}
    for cell in report["cells"]:
        if cell["op"] == "layer" and cell["floor_us"]:
            title = f"{cell['shape']}\n{cell['format']}, {cell['routing']}"
            lines = panels.setdefault(title, collections.defaultdict(dict))
            ours = {"ours": cell["ours_us"], "ours, in Gluon": cell.get("gluon_us")}
            for name, us in (ours | cell["peers_us"]).items():
                if us:
                    lines[name][cell["tokens"]] = us / cell["floor_us"]
    if not panels:
        return None

    names = dict.fromkeys(name for lines in panels.values() for name in lines)
    colours = {name: "black" if name == "ours" else f"C{i}" for i, name in enumerate(names)}
    columns, rows = min(len(panels), COLUMNS), math.ceil(len(panels) / COLUMNS)
    figure = Figure(figsize=(max(4 * columns, 8), 3 * rows + 1), layout="constrained")
    handles = {}
    for index, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        handles["floor"] = axes.axhline(1, color="grey", linestyle="--")
        for name, ratios in lines.items():
            points = zip(*sorted(ratios.items()), strict=True)
            (handles[name],) = axes.loglog(*points, marker=".", color=colours[name], base=2)
        axes.set(title=title, xlabel="tokens", ylabel="time ÷ floor")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=COLUMNS)
    figure.suptitle(report["gpu"])
    figure.savefig(path, dpi=100)
    return path
