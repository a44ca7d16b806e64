"""Reads a study: a grid over options. See docs/experiments.md."""

import difflib
import json
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._files import check_version
from fast_trainer.core._options import whole
from fast_trainer.core._yaml import WORDS, plain, read_mapping

_KEYS = {
    "format_version": int,
    "options": dict,
    "grid": dict,
    "repeats": int,
    "rows": list,
    "columns": list,
    "slurm": dict,
}
_KINDS = {int: "a whole number", dict: "a mapping", list: "a list"}
_MOST_JOBS = 100_000


@dataclass(frozen=True)
class Point:
    labels: list[str]
    options: dict[str, Any]


@dataclass(frozen=True)
class Study:
    path: Path
    axes: list[str]
    points: list[Point]
    repeats: int
    rows: list[str]
    """The keys that tell a point's results apart, where it gives a list of them."""
    columns: list[str]
    slurm: dict[str, Any]


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    return value if isinstance(value, str) else json.dumps(value)


def _named(options: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lstrip("-").replace("-", "_"): value for name, value in options.items()}


def _choices(axis: str, values: Any) -> dict[str, dict[str, Any]]:
    """The options that each label of an axis stands for."""
    if isinstance(values, list) and values:
        return {as_text(value): _named({axis: value}) for value in values}
    if isinstance(values, dict) and values and all(isinstance(bundle, dict) for bundle in values.values()):
        return {label: _named(bundle) for label, bundle in values.items()}
    raise InputError(f"The axis {shown(axis)} must be a list such as [64, 128], or names that each map to options.")


def read_study(path: Path, overrides: dict[str, Any]) -> Study:
    """The overrides replace common options; the grid's own go before both."""
    root = read_mapping(path)
    try:
        return _study(path, {} if root is None else plain(root, words=WORDS), overrides)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _study(path: Path, document: dict[str, Any], overrides: dict[str, Any]) -> Study:
    for key, value in document.items():
        if key not in _KEYS:
            close = difflib.get_close_matches(key, _KEYS, n=1)
            cure = f"did you mean {close[0]}?" if close else "options go under `options` or `grid`."
            raise InputError(f"The key {shown(key)} is unknown; {cure}")
        if type(value) is not _KEYS[key]:
            raise InputError(f"{key} is {shown(value)}, but must be {_KINDS[_KEYS[key]]}.")
    check_version(Path(path.name), document.get("format_version", 1), 1)
    common, jobs = _named(document.get("options", {})) | _named(overrides), document.get("repeats", 1)
    axes = {axis: _choices(axis, values) for axis, values in document.get("grid", {}).items()}
    repeats = whole(1)("repeats", jobs)
    for choices in axes.values():
        jobs *= len(choices)
    if jobs > _MOST_JOBS:
        raise InputError(f"The grid has {jobs:,} jobs, over the limit of {_MOST_JOBS:,}.")
    points = []
    for labels in product(*axes.values()):
        bundles = [choices[label] for choices, label in zip(axes.values(), labels, strict=True)]
        points.append(Point(list(labels), common | {name: value for one in bundles for name, value in one.items()}))
    rows, columns = ([as_text(name) for name in document.get(key, [])] for key in ("rows", "columns"))
    return Study(path, list(axes), points, repeats, rows, columns, document.get("slurm", {}))
