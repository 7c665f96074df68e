"""plot.py FILE.svg

Draws the curves that arrive as JSON on standard input, one panel a call. It runs
under the peers' Python, which has Matplotlib.
"""

from __future__ import annotations

import json
import sys

import matplotlib
from matplotlib.figure import Figure

from tables import Curves, size_name

LIMITS = {"memcpy", "raw socket"}
TICKS = [8, 256, 8 << 10, 256 << 10, 8 << 20]


def main() -> None:
    curves: Curves = json.load(sys.stdin)
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gocomm"})
    figure = Figure(figsize=(5 * len(curves), 3.8), layout="constrained")
    for axes, (call, lines) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items()
    ):
        for name, points in lines.items():
            style = {"color": "gray", "linestyle": ":"} if name in LIMITS else {"marker": "."}
            sizes, seconds = zip(*points)
            axes.loglog(sizes, [s * 1e6 for s in seconds], label=name, **style)
        axes.set(title=call, ylabel="µs (lower is better)")
        axes.set_xticks(TICKS, [size_name(size) for size in TICKS])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
