"""From the jobs' results to a table of means and deviations."""

import csv
import dataclasses
import io
import json
import statistics
from pathlib import Path
from typing import Any

from jobs import Job
from study import Study, as_text

from fast_trainer.core._files import write_json, write_text
from fast_trainer.core._spreadsheets import inert
from fast_trainer.report._results import SWEEP_FILE, SWEEP_VERSION, Row, Sweep, is_number, read_run

_SIMULATED = ("cache", "cache_size")
_USUAL_COLUMNS = ("test.accuracy", "test.auroc", "test.rmse", "seconds", "remote_bytes")
Measures = dict[str, float]


def _flat(result: dict[str, Any], prefix: str = "") -> Measures:
    measures = {}
    for name, value in result.items():
        if isinstance(value, dict):
            measures |= _flat(value, f"{prefix}{name}.")
        elif is_number(value):
            measures[prefix + name] = value
    return measures


def _results(job: Job) -> list[dict[str, Any]]:
    """A run's summary gains the means of its epochs."""
    results = json.loads(job.result.read_bytes())
    if isinstance(results, dict) and (job.folder / "run" / "run.json").is_file():
        epochs = [_flat(epoch) for epoch in read_run(job.folder / "run", "").epochs]
        names = {name for epoch in epochs for name in epoch if not name.startswith("valid.")} - {"epoch"}
        results |= {name: statistics.fmean(epoch.get(name, 0) for epoch in epochs) for name in sorted(names)}
    results = results if isinstance(results, list) else [results]
    if not all(isinstance(result, dict) for result in results):
        raise ValueError("it is neither an object nor a list of them")
    return results


def collect(study: Study, jobs: list[list[Job]], out: Path) -> Sweep:
    """`jobs` has the repeats of each point."""
    results: dict[Job, list[dict[str, Any]]] = {}
    failures = {job: job.failure() for repeats in jobs for job in repeats}
    for job in failures:
        try:
            results[job] = _results(job) if job.result.is_file() else []
        except (ValueError, OSError) as error:
            results[job], failures[job] = [], f"{job.result} cannot be read ({error}); remove it to run the job again."
    everything = [result for listed in results.values() for result in listed]
    has_lists = any(len(listed) > 1 for listed in results.values())
    keys = study.rows or [
        key for key in _SIMULATED if has_lists and key not in study.axes and any(key in one for one in everything)
    ]
    found = list(dict.fromkeys(name for result in everything for name in _flat(result)))
    columns = study.columns or [name for name in _USUAL_COLUMNS if name in found] or found
    rows = []
    for point, repeats in zip(study.points, jobs, strict=True):
        groups: dict[tuple[str, ...], list[Measures]] = {}
        for result in (result for job in repeats for result in results[job]):
            groups.setdefault(tuple(as_text(result.get(key, "")) for key in keys), []).append(_flat(result))
        failure = next(filter(None, map(failures.get, repeats)), None)
        run = str((repeats[0].folder / "run").relative_to(out.absolute()))
        for labels, measures in (groups or {("",) * len(keys): []}).items():
            values = [[one[name] for one in measures if name in one] for name in columns]
            means = [statistics.fmean(column) if column else None for column in values]
            deviations = [statistics.stdev(column) if len(column) > 1 else None for column in values]
            rows.append(Row([*point.labels, *labels], means, deviations, len(measures), failure, run))
    return Sweep(study.path.stem, [*study.axes, *keys], columns, study.repeats, rows)


def write_tables(sweep: Sweep, out: Path) -> None:
    write_json(out / SWEEP_FILE, {"format_version": SWEEP_VERSION, **dataclasses.asdict(sweep)})
    heads = [*sweep.axes, *(f"{name}{ending}" for name in sweep.columns for ending in ("", ".std")), "finished"]
    lines: list[list[Any]] = [list(map(inert, heads))]
    for row in sweep.rows:
        figures = [figure for pair in zip(row.means, row.deviations, strict=True) for figure in pair]
        lines.append([*map(inert, row.labels), *figures, row.finished])
    csv.writer(table := io.StringIO()).writerows(lines)
    write_text(out / "table.csv", table.getvalue())
