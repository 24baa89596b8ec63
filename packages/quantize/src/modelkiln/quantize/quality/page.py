"""The report as one HTML file that needs nothing else: the figures, a plot and a table."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template

from modelkiln.quantize.layers import LayerRecord, percent, relative_error
from modelkiln.quantize.report import Outcome

_WIDTH, _HEIGHT = 960, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 12, 12, 40
_LEAST, _MOST = -6, 1  # powers of ten that the plot may span
_TICKS = 12


def write_page(path: Path, title: str, outcome: Outcome) -> None:
    assert outcome.quality is not None
    layers, results = outcome.layers, outcome.quality.trace.sqnr
    series = {"weight": {layer: layer.sqnr for layer in layers}, "result": results}
    template = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    page = template.substitute(
        title=escape(title),
        sizes=escape(outcome.sizes),
        summary="\n".join(f"<li>{escape(line)}</li>" for line in outcome.lines()),
        width=_WIDTH,
        height=_HEIGHT,
        plot="\n".join(_plot(layers, series)),
        rows="\n".join(_row(n, layer, results.get(layer)) for n, layer in enumerate(layers, 1)),
    )
    path.write_text(page, encoding="utf-8")


def _plot(
    layers: Sequence[LayerRecord], series: Mapping[str, Mapping[LayerRecord, float]]
) -> Iterator[str]:
    def power(sqnr: float) -> float:
        return min(max(-sqnr / 20, _LEAST), _MOST)

    powers = [power(sqnr) for points in series.values() for sqnr in points.values()] or [-2]
    low, high = math.ceil(min(powers)) - 1, math.floor(max(powers)) + 1
    width, height = _WIDTH - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM

    def x(number: int) -> float:
        return round(_LEFT + width * (number - 0.5) / len(layers), 1)

    def y(value: float) -> float:
        return round(_TOP + height * (high - value) / (high - low), 1)

    levels = (p + math.log10(factor) for p in range(low, high + 1) for factor in (1, 3))
    for level in (level for level in levels if level <= high):
        yield f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y(level)}" y2="{y(level)}"/>'
        label = f"{100 * 10**level:.6f}".rstrip("0").rstrip(".")
        yield f'<text x="{_LEFT - 8}" y="{y(level) + 4}" text-anchor="end">{label}%</text>'
    for number in range(1, len(layers) + 1, len(layers) // _TICKS + 1):
        yield f'<text x="{x(number)}" y="{_HEIGHT - 24}" text-anchor="middle">{number}</text>'
    yield f'<text x="{_LEFT + width / 2}" y="{_HEIGHT - 4}" text-anchor="middle">layer</text>'
    for kind, errors in series.items():
        points = [
            (n, one, y(power(errors[one]))) for n, one in enumerate(layers, 1) if one in errors
        ]
        corners = " ".join(f"{x(number)},{place}" for number, _, place in points)
        yield f'<g class="{kind}"><polyline points="{corners}"/>'
        for number, layer, place in points:
            tip = f"{escape(layer.name)}: {percent(relative_error(errors[layer]))} in its {kind}"
            dot = f'<circle cx="{x(number)}" cy="{place}" r="3"><title>{tip}</title></circle>'
            yield f'<a href="#layer-{number}">{dot}</a>'
        yield "</g>"


def _row(number: int, layer: LayerRecord, result: float | None) -> str:
    cells = [str(number), escape(layer.name), escape(layer.role), str(layer.bits)]
    for sqnr in (layer.sqnr, result):
        cells += ["", ""] if sqnr is None else [percent(relative_error(sqnr)), f"{sqnr:.1f}"]
    return f'<tr id="layer-{number}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'
