"""Draws docs/performance.svg from the result of the `llama` benchmark."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

# Intel's plugin 0.26.0, on the same model and traffic, on a lenient form of the stand-in. Both forms count these alike.
INTEL = {
    "Shapes compiled while serving": 268,
    "Work over useful work": 1.25,
    "Launches in a decode step, 4 layers": 21,
    "The same, 32 layers (by arithmetic)": 49,
    "Copies in a decode step": 12,
}


def draw(result: dict[str, Any], path: Path) -> None:
    step = result["decode_step"]
    ours = [
        result["shapes_after_ready"],
        round(result["work_over_useful"], 2),
        step["launches"],
        step["launches"] + 32 - 4,
        step["uploads"] + step["reads"],
    ]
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
