"""Checks a pipeline's description in a config file. This module imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._options import boolean, text, whole
from fast_trainer.core._registry import absolute_name

PIPELINE = "pipeline"
"""A run that trains a pipeline records this as its model's name."""


def _streams(name: str, value: Any) -> Any:
    entries = (
        {value: {}}
        if isinstance(value, str)
        else {text(name, v): {} for v in value}
        if isinstance(value, list)
        else value
    )
    is_valid = isinstance(entries, Mapping) and all(
        isinstance(entry, Mapping) and entry.keys() <= {"shape", "dtype", "description"} for entry in entries.values()
    )
    if not is_valid:
        raise InputError(
            f"{name} is {shown(value)}, but must list streams, or map them to a shape, dtype and description."
        )
    return dict(entries)


def _mapping(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} is {shown(value)}, but must map names to values.")
    return dict(value)


_CHECKS = {
    "type": text,
    "module": text,
    "options": _mapping,
    "width": whole(1, 1 << 20),
    "reads": _streams,
    "adds": _streams,
    "rename": _mapping,
    "frozen": boolean,
    "load": text,
    "load_name": text,
}


def checked_spec(name: str, value: Any) -> dict[str, dict[str, Any]]:
    spec = {}
    for owner, given in _mapping(name, value).items():
        place = f"{name}.{owner}"
        if unknown := [key for key in _mapping(place, given) if key not in _CHECKS]:
            raise InputError(f"{place} has the unknown key {shown(unknown[0])}; the keys are {', '.join(_CHECKS)}.")
        if ("type" in given) == ("module" in given):
            raise InputError(f"{place} needs either a type (embedding, linear, concat or a model) or a module.")
        if (odd := "options" if "type" in given else "width") in given:
            raise InputError(f"{place} cannot have {odd}: a type takes a width, and a module takes options.")
        spec[owner] = {key: _CHECKS[key](f"{place}.{key}", entry) for key, entry in given.items()}
    return spec


def with_absolute_paths(spec: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    resolvers = {"type": absolute_name, "module": absolute_name, "load": lambda run: str(Path(run).resolve())}
    return {
        owner: {key: resolvers[key](value) if key in resolvers else value for key, value in entry.items()}
        for owner, entry in spec.items()
    }
