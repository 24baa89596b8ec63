"""Speeds as an SVG: a panel for each measure, a bar for each model and engine."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.method import GENAI, LLAMA, LLAMA_NO_FLASH, OPENVINO, OURS
from benchmarks.processes import BenchmarkError
from benchmarks.report import SPEEDS, engines_with
from benchmarks.results import Block, Results
from benchmarks.targets import fastest_peer

_COLOURS = {
    OURS: "#d55e00",
    LLAMA: "#0072b2",
    LLAMA_NO_FLASH: "#003f63",
    GENAI: "#56b4e9",
    OPENVINO: "#999999",
}
_BAR = 1 / (len(_COLOURS) + 1)


def draw(results: Results, path: Path) -> None:
    panels = [
        (title, measure, blocks)
        for section, measure, title in SPEEDS
        if (blocks := [block for block in results.section(section) if block.rounds(OURS, measure)])
    ]
    if not panels:
        raise BenchmarkError("There is nothing to plot without the `short` or the `long` section.")
    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(5 * columns, 3 * rows + 0.7), layout="constrained")
    for place, (title, measure, blocks) in enumerate(panels, start=1):
        _panel(figure.add_subplot(rows, columns, place), title, measure, blocks)
    shown = {name for _, measure, blocks in panels for name in engines_with(blocks, measure)}
    keys = [Patch(color=colour, label=name) for name, colour in _COLOURS.items() if name in shown]
    figure.legend(handles=keys, loc="outside lower center", ncols=3 * columns - 1, frameon=False)
    # Text stays text, and the same results give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})


def _panel(axes: Axes, title: str, measure: str, blocks: list[Block]) -> None:
    """Heights are relative, as the models' speeds differ twentyfold. Labels are absolute."""
    for group, block in enumerate(blocks):
        unit = block.median(fastest_peer(block, measure) or OURS, measure)
        names = [name for name in _COLOURS if block.rounds(name, measure)]
        for slot, name in enumerate(names):
            rate = block.median(name, measure)
            x = group + (slot - (len(names) - 1) / 2) * _BAR
            bars = axes.bar(x, rate / unit, _BAR, color=_COLOURS[name])
            axes.bar_label(bars, [f"{rate:.0f}" if rate >= 100 else f"{rate:.1f}"], fontsize=8)
    axes.axhline(1, color="black", linewidth=0.6, linestyle=":", zorder=0)
    axes.set_xticks(range(len(blocks)), [block.model for block in blocks])
    axes.set_xlim(-0.6, len(blocks) - 0.4)
    axes.set_title(f"{title} (labels: tokens/s)", fontsize=10)
    axes.set_ylabel("fastest peer = 1")
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
