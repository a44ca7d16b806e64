"""Reads YAML and JSON without YAML's surprises: `off` and `1:30` stay text, and no name may come twice."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fast_trainer.core._errors import InputError, first_line

_LARGEST_CONFIG_BYTES = 1 << 20
_DEEPEST = 8
WORDS = {"true": "true", "yes": "true", "false": "false", "no": "false", "~": "null"}
"""These unquoted words are read as the JSON values that they map to."""
_SPELLINGS = WORDS | {"none": "null"}


def read_mapping(path: Path) -> Any:
    """Parses a config file and returns its root YAML node, or None for an empty file."""
    with path.open("rb") as file:
        content = file.read(_LARGEST_CONFIG_BYTES + 1)
    if len(content) > _LARGEST_CONFIG_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for a config file.")
    root = composed(content, path)
    if root is not None and root.id != "mapping":
        raise InputError(f"{path} must map options to values, one a line, such as `epochs: 10`.")
    return root


def composed(content: bytes, path: Path | str) -> Any:
    """Parses YAML or JSON into YAML nodes, leaving every scalar as text."""
    import yaml

    try:
        # YAML forbids the tabs that JSON may be indented with.
        return yaml.compose(re.sub(rb"(?m)^\t+", b" ", content), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(
            f"{place}: not YAML or JSON ({getattr(error, 'problem', None) or first_line(error)})."
        ) from error


def plain(node: Any, depth: int = 0, words: Mapping[str, str] = _SPELLINGS) -> Any:
    """Converts a YAML node to Python values. An unquoted scalar is read as JSON if possible, and else stays text."""
    if depth > _DEEPEST:
        raise InputError(f"It is nested more than {_DEEPEST} deep.")
    if node.id == "sequence":
        return [plain(item, depth + 1, words) for item in node.value]
    if node.id == "mapping":
        entries = {str(key.value): plain(value, depth + 1, words) for key, value in node.value}
        if len(entries) < len(node.value):
            raise InputError(f"The mapping at line {node.start_mark.line + 1} has a name twice.")
        return entries
    try:
        return node.value if node.style else json.loads(words.get(node.value.lower(), node.value), parse_constant=str)
    except ValueError:
        return node.value
