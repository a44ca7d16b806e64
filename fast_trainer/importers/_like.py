"""Reads the encodings of the run or dataset that `--like` names. See docs/formats.md."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._files import read_versioned_json
from fast_trainer.data._features import Encoding, encoded_width
from fast_trainer.data._format import MANIFEST, read_data
from fast_trainer.importers.tables._table import Table, plain_name

_RUN_RECORD, _RUN_FORMAT_VERSION = "run.json", 1
_SCALED = {"mean", "scale"}
_NEEDED_KEYS = {
    **dict.fromkeys(("number", "boolean"), _SCALED),
    "vector": {"width", "fill"},
    "array": {"width", "fill"},
    "amount": _SCALED | {"unit", "decimal"},
    "date": _SCALED | {"format", "periods"},
    "category": {"values"},
    "list": {"values", "separator"},
}


@dataclass(frozen=True)
class Template:
    """A template says which features another run or dataset has, and how they were made."""

    path: Path
    encodings: list[Encoding]
    width: int

    @classmethod
    def read(cls, name: str) -> "Template":
        path = Path(name)
        if (path / MANIFEST).is_file():
            nodes = read_data(path)[0].nodes
            encodings, width = nodes.encodings, nodes.features.width if nodes.features else 0
        elif (path / _RUN_RECORD).is_file():
            record = read_versioned_json(path / _RUN_RECORD, _RUN_FORMAT_VERSION)
            encodings, width = record.get("feature_encodings"), record.get("num_features", 0)
        else:
            raise InputError(f"--like needs the folder of a run or a dataset, which {path} is not.")
        if encodings is not None and not _are_sound(encodings, width):
            raise InputError(f"The feature_encodings of {path} are damaged, or from a newer fast-trainer.")
        return cls(path, encodings or [], width)

    @property
    def columns(self) -> list[Encoding]:
        """The encodings that come from a node table."""
        return [encoding for encoding in self.encodings if encoding["kind"] != "array"]

    def position_in(self, table: Table, name: str) -> int:
        for normal in (str.casefold, plain_name):
            matches = [i for i, other in enumerate(table.names) if normal(other) == normal(name)]
            if len(matches) > 1 or sum(encoding["column"] == name for encoding in self.columns) > 1:
                raise InputError(f"--like cannot tell the columns named {shown(name)} apart; rename them.")
            if matches:
                return matches[0]
        raise InputError(f"{table.path} lacks the column {shown(name)}, which {self.path} uses; add it.")


def _are_sound(encodings: Any, width: Any) -> bool:
    try:
        return all(map(_is_sound, encodings)) and sum(map(encoded_width, encodings)) == width
    except (KeyError, TypeError, ValueError, AttributeError):
        return False


def _is_sound(entry: Encoding) -> bool:
    texts = [entry["column"], *entry.get("values", ()), entry.get("format", ""), entry.get("separator") or ""]
    divisors = [entry.get("scale", 1), *entry.get("periods", ())]
    fills = np.ravel(entry.get("fill", [0] * entry.get("width", 1)))
    return bool(
        _NEEDED_KEYS[entry["kind"]] <= entry.keys()
        and all(isinstance(text, str) for text in texts)
        and np.isfinite([entry.get("mean", 0), *divisors, *fills]).all()
        and min(divisors) > 0
        and len(fills) == entry.get("width", 1)
    )
