"""One HTML page, which loads nothing and runs no script."""

import json
from collections.abc import Iterator
from pathlib import Path

from fast_trainer.core._sizes import binary_size, decimal_size
from fast_trainer.report._charts import Line, legend, line_chart, shares, swatch
from fast_trainer.report._diagnosis import LOADER_STAGES, bottleneck, stage_seconds
from fast_trainer.report._figures import written
from fast_trainer.report._html import Markup, table, tag
from fast_trainer.report._results import RunResults, Sweep, is_number
from fast_trainer.training.run_folder._folder import IMAGES

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_STYLE = Markup("""
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 66rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem } h2 { font-size: 1.25rem; margin-top: 2rem } h3 { margin: 0 } h4 { margin: 1rem 0 .3rem }
section { border: 1px solid #ddd; border-radius: 8px; padding: 1rem; margin: 1rem 0 }
table { border-collapse: collapse; overflow-wrap: normal } .scrolls { overflow-x: auto }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #e4e4e4; text-align: left; vertical-align: top }
.number { text-align: right; font-variant-numeric: tabular-nums } td.number { white-space: nowrap }
.charts { display: flex; flex-wrap: wrap; gap: 1rem } figure { margin: 1rem 0 0; flex: 0 1 32rem }
figcaption { font-weight: 600 } svg { width: 100%; height: auto }
.legend { list-style: none; display: flex; flex-wrap: wrap; gap: 0 1.2rem; padding: 0; margin: .3rem 0 }
.swatch { display: inline-block; width: 1.2rem; margin-right: .4rem; vertical-align: middle }
.bar { display: flex; height: 1.3rem; border-radius: 4px; overflow: hidden }
.verdict { background: #f1f6fa; border-left: 4px solid #0072b2; padding: .5rem .8rem }
.note { color: #555; margin: .3rem 0 } details { margin-top: .8rem } summary { cursor: pointer }
""")


def page(sweeps: list[Sweep], runs: list[RunResults]) -> str:
    names = [sweep.name for sweep in sweeps] or [run.name for run in runs]
    title = f"Report on {names[0]}" if len(names) == 1 else "Training report"
    body = [tag("h1", title), *(part for sweep in sweeps for part in _sweep(sweep))]
    if runs:
        body += [tag("h2", "Runs"), _overview(runs), *_curves(runs), tag("h2", "Where the time went")]
        body += [tag("section", _details(style, run)) for style, run in enumerate(runs)]
    head = tag("head", _HEAD, tag("title", title), tag("style", _STYLE))
    text = "<!doctype html>\n" + tag("html", head, tag("body", body), lang="en") + "\n"
    # A file's name may hold bytes that are not UTF-8.
    return text.encode(errors="replace").decode()


def _sweep(sweep: Sweep) -> Iterator[Markup]:
    yield tag("h2", f"Sweep {sweep.name}")
    rows = [
        [*row.labels, *map(written, sweep.columns, row.means, row.deviations), f"{row.finished} of {sweep.repeats}"]
        for row in sweep.rows
    ]
    yield table([*sweep.axes, *sweep.columns, "finished"], rows, len(sweep.axes))
    yield tag("p", "Means and sample deviations over the repeats.", kind="note")
    for row in sweep.rows:
        if row.failure is not None:
            yield tag("p", tag("strong", f"Failed: {', '.join(row.labels)}. "), row.failure)
    if series := _series(sweep):
        lines = [Line(style, sorted(points)) for style, points in enumerate(series.values())]
        yield tag("div", line_chart(f"{sweep.columns[0]} by {sweep.axes[-1]}", lines, from_zero=True), kind="charts")
        yield legend((style, name) for style, name in enumerate(series) if name)


def _series(sweep: Sweep) -> dict[str, list[tuple[float, float]]]:
    """Returns the points to plot: the first column against the last axis, if that axis has several numeric values."""
    series: dict[str, list[tuple[float, float]]] = {}
    for row in sweep.rows if sweep.axes and sweep.columns else ():
        if (mean := row.means[0]) is not None:
            try:
                series.setdefault(", ".join(row.labels[:-1]), []).append((float(row.labels[-1]), mean))
            except ValueError:
                return {}
    return series if any(len(points) > 1 for points in series.values()) else {}


def _metric(run: RunResults) -> str:
    if run.summary is not None:
        return run.summary["selected_by"]
    scores = run.histories[0][0]["valid"] if run.histories else {}
    return str(run.options.get("select_by") or next((name for name in scores if name not in ("count", "loss")), "loss"))


def _overview(runs: list[RunResults]) -> Markup:
    def score(run: RunResults, split: str) -> str:
        if run.summary is None:
            return "unfinished"
        scores, spread = run.summary.get(split, {}), run.summary.get("std", {}).get(split, {})
        return (
            written("", scores.get(_metric(run)), spread.get(_metric(run)))
            if is_number(scores.get(_metric(run)))
            else ""
        )

    rows = [
        [
            tag("span", swatch(style), tag("a", run.name, href=f"#run-{style}")),
            str(run.model),
            _metric(run),
            score(run, "valid"),
            score(run, "test"),
            str(max(map(len, run.histories), default=0)),
            written("", run.mean("seconds")) if run.histories else "",
            binary_size(max(epoch.get("peak_memory_bytes", 0) for epoch in run.epochs)) if run.histories else "",
        ]
        for style, run in enumerate(runs)
    ]
    return table(["run", "model", "metric", "valid", "test", "epochs", "seconds an epoch", "peak memory"], rows, 3)


def _curves(runs: list[RunResults]) -> Iterator[Markup]:
    charts: dict[str, list[Line]] = {}
    for style, run in enumerate(runs):
        for history in run.histories:
            charts.setdefault("Training loss", []).append(Line(style, [(e["epoch"], e["loss"]) for e in history]))
            scores = [(epoch["epoch"], epoch["valid"].get(_metric(run))) for epoch in history]
            if points := [(epoch, score) for epoch, score in scores if score is not None]:
                charts.setdefault(f"Validation {_metric(run)}", []).append(Line(style, points))
    if charts:
        yield tag("h2", "Learning curves")
        yield tag("div", (line_chart(f"{name} by epoch", lines) for name, lines in charts.items()), kind="charts")
        yield legend(enumerate(run.name for run in runs))


def _details(style: int, run: RunResults) -> Iterator[Markup]:
    yield tag("h3", swatch(style), run.name, id=f"run-{style}")
    if run.dataset:
        yield tag("p", f"{run.model} on {Path(str(run.dataset)).name}", kind="note")
    yield tag("p", bottleneck(run), kind="verdict")
    if run.histories:
        yield tag("h4", "An epoch, on rank 0")
        yield shares(stage_seconds(run), lambda seconds: f"{seconds:,.3g} s" if seconds < 100 else f"{seconds:,.0f} s")
        loading = {stage: run.mean(stage, "stage_seconds") for stage in LOADER_STAGES}
        if listed := ", ".join(f"{stage} {written('', seconds)} s" for stage, seconds in loading.items() if seconds):
            yield tag("p", f"The loader's own time, which prefetching overlaps with these: {listed}.", kind="note")
        yield from _traffic(run)
    options = [[name, value if isinstance(value, str) else json.dumps(value)] for name, value in run.options.items()]
    yield tag("details", tag("summary", "Options"), table(["option", "value"], options, 2))


def _traffic(run: RunResults) -> Iterator[Markup]:
    local, cached, remote = (run.mean(f"{tier}_rows") for tier in ("local", "cached", "remote"))
    if local + cached + remote == 0:
        return
    is_images = run.task == IMAGES
    yield tag("h4", f"{'Images' if is_images else 'Feature rows'} in an epoch, on all ranks")
    yield shares({"local": local, "cached": cached, "decoded" if is_images else "remote": remote}, "{:,.0f}".format)
    if cached + remote == 0:
        yield tag("p", "Every row is local, so there is no traffic.", kind="note")
    else:
        traffic = "" if is_images else f" The traffic is {decimal_size(run.mean('remote_bytes'))}."
        yield tag("p", f"The cache's hit rate is {cached / (cached + remote):.0%}.{traffic}", kind="note")
