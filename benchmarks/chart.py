"""Draws docs/performance.svg from the result of the `llama` benchmark."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

# Intel's plugin 0.26.0, on the same model and traffic, on an earlier form of the stand-in.
INTEL = {
    "Graphs at ready": 55,
    "Shapes at ready": 481,
    "Shapes after ready": 268,
    "GFLOP for the traffic": 461,
    "Launches per decode step": 21,
    "Uploads per decode step": 11,
}


def draw(result: dict[str, Any], path: Path) -> None:
    keys, step = ("graphs_at_ready", "shapes_at_ready", "shapes_after_ready", "gflop"), result["decode_step"]
    ours = [*(result[key] for key in keys), step["launches"], step["uploads"]]
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(INTEL), 100, color="#dddddd")
    pairs = list(zip(ours, INTEL.values(), strict=True))
    bars = axes.barh(list(INTEL), [100 * mine / theirs for mine, theirs in pairs], color="#7fb2e5")
    axes.bar_label(bars, [f"{mine:g} vs {theirs}" for mine, theirs in pairs], padding=3)
    axes.set(xlim=(0, 118), xlabel="% of Intel's plugin 0.26.0, counted on the stand-in (less is better)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):  # text as text, and the same file each time
        figure.savefig(path, metadata={"Date": None})
