"""Draws the speed chart of the docs from the benchmark's figures: `chart.py FIGURES.json CHART.svg`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

BARS = {"torch": ("torch.compile", "#9aa0a6"), "stoker": ("stoker", "#d9480f")}


def draw(figures: dict[str, dict[str, dict[str, float]]], target: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "stoker", "font.size": 9})
    figure = Figure(figsize=(7, 0.9 + 0.36 * len(figures)), layout="constrained")
    axes = figure.subplots()
    for position, (engine, (label, colour)) in enumerate(BARS.items()):
        measured = [(row, rows) for row, rows in enumerate(figures.values()) if engine in rows]
        speedups = [rows["eager"]["step"] / rows[engine]["step"] for _, rows in measured]
        places = [row + 0.4 * position - 0.2 for row, _ in measured]
        bars = axes.barh(places, [speedup - 1 for speedup in speedups], 0.4, left=1, label=label, color=colour)
        axes.bar_label(bars, [f"{speedup:.1f}" for speedup in speedups], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="Steps per second, as a multiple of eager's", xlim=(0.6, 300))
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
    axes.set_yticks(range(len(figures)), list(figures))
    axes.set_ylim(len(figures) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(target, metadata={"Date": None, "Creator": None} if target.suffix == ".svg" else None)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
