"""Checked reading of the JSON that people and other programs write."""

import json
from pathlib import Path
from typing import Any

from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.core._options import Check, whole


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({first_line(error)}).") from error


class Entry:
    """An entry is a JSON object with checked access to its keys. `place` names it in error messages."""

    def __init__(self, content: Any, place: str) -> None:
        if not isinstance(content, dict):
            raise InputError(f"{place} is {shown(content)}, but must be a JSON object.")
        self.content, self.place = content, place

    def __contains__(self, key: str) -> bool:
        return self.content.get(key) is not None

    def get(self, key: str, check: Check) -> Any:
        if key not in self:
            raise self.error(f"it has no {key}")
        return check(f"{self.place}: {key}", self.content[key])

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}.")


def list_of(check_one: Check = lambda name, value: value) -> Check:
    def check(name: str, values: Any) -> tuple[Any, ...]:
        if not isinstance(values, list | tuple):
            raise InputError(f"{name} is {shown(values)}, but must be a list.")
        return tuple(check_one(f"{name}[{place}]", value) for place, value in enumerate(values))

    return check


counts = list_of(whole(0))
