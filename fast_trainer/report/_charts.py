"""Charts for the page. Names go into HTML beside the drawing, never into it."""

import io
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fast_trainer.report._html import Markup, tag

_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#7a5195",
    "#6b6b6b",
    "#8c564b",
    "#a6a600",
)
_DASHES = ("solid", "dashed", "dotted")


class Line(NamedTuple):
    """A line is one series of a chart. `style` selects its colour and dashes."""

    style: int
    points: list[tuple[float, float]]


def _colour(style: int) -> str:
    return _COLOURS[style % len(_COLOURS)]


def _dash(style: int) -> str:
    return _DASHES[style // len(_COLOURS) % len(_DASHES)]


def swatch(style: int) -> Markup:
    return tag("span", kind="swatch", style=f"border-top: 4px {_dash(style)} {_colour(style)}")


def legend(entries: Iterable[tuple[int, str]]) -> Markup:
    return tag("ul", (tag("li", swatch(style), name) for style, name in entries), kind="legend")


def line_chart(caption: str, lines: list[Line], from_zero: bool = False) -> Markup:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    figure = Figure(figsize=(5.2, 3.2), layout="constrained")
    axes = figure.subplots()
    for style, points in lines:
        marker = "o" if len(points) <= 20 else None
        axes.plot(*zip(*points, strict=True), color=_colour(style), linestyle=_dash(style), marker=marker, markersize=3)
    if all(float(x).is_integer() for line in lines for x, _ in line.points):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if from_zero:
        axes.set_ylim(0, None)
    if axes.get_ylim()[1] >= 1e4:
        axes.yaxis.set_major_formatter(EngFormatter())
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    drawing = io.StringIO()
    with rc_context({"svg.hashsalt": "fast-trainer"}):
        figure.savefig(drawing, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = drawing.getvalue()
    return tag("figure", tag("figcaption", caption), Markup(svg[svg.index("<svg") :]))


def shares(parts: dict[str, float], written: Callable[[float], str]) -> Markup:
    """Returns one bar, cut in proportion to the parts, with its legend."""
    total = sum(parts.values())
    shown = [(style, name, value) for style, (name, value) in enumerate(parts.items()) if value > 0]
    pieces = (
        tag("span", title=name, style=f"width: {value / total:.2%}; background: {_colour(style)}")
        for style, name, value in shown
    )
    entries = ((style, f"{name} {written(value)} ({value / total:.0%})") for style, name, value in shown)
    return tag("div", tag("div", pieces, kind="bar"), legend(entries))
