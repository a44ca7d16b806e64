"""Chooses how each column of a node table is read: by the options, by its cells, or as `--like` says."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._features import Encoding
from fast_trainer.importers._columns import LONGEST_CATEGORY, MOST_CHOSEN_CATEGORIES, ColumnProfile
from fast_trainer.importers._encoders import Encoder
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._notations import (
    DATE_FORMATS,
    LIST_SEPARATORS,
    Notations,
    apparent_kind,
    as_items,
    as_vectors,
)
from fast_trainer.importers._text_features import text_encoding
from fast_trainer.importers.tables._cells import as_texts
from fast_trainer.importers.tables._table import Table

MOST_FREQUENT_VALUES = 256
"""Of a column that the user did not name, only this many categories or items get a feature each."""


class _Counts:
    """These count a column's categories or items, until there are too many."""

    def __init__(self) -> None:
        self.of_value: Counter[str] = Counter()

    @property
    def overflowed(self) -> bool:
        return len(self.of_value) > MOST_CHOSEN_CATEGORIES

    def add(self, texts: pa.Array) -> None:
        if not self.overflowed:
            values, counts = pc.value_counts(texts)[: MOST_CHOSEN_CATEGORIES + 2].flatten()
            self.of_value.update(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)))
            del self.of_value[""]

    def frequent(self) -> Encoding | None:
        """Returns the most frequent values, or None if they are too long or too seldom repeated to be categories."""
        counts = self.of_value
        if self.overflowed or not 0 < len(counts) <= counts.total() / 2 or max(map(len, counts)) > LONGEST_CATEGORY:
            return None
        kept = sorted(counts, key=lambda value: (-counts[value], value))[:MOST_FREQUENT_VALUES]
        return {"values": sorted(kept)} | ({"other": True} if len(kept) < len(counts) else {})


class _Items:
    """These are the items of a column of lists, counted under each separator that may still turn out to be its own."""

    def __init__(self) -> None:
        self._counts: dict[str | None, _Counts] = {separator: _Counts() for separator in LIST_SEPARATORS}
        self.separator: str | None = None

    def add(self, column: pa.Array) -> None:
        if not pa.types.is_large_list(column.type):
            # In a list of quoted items, a separator inside the quotes is part of an item.
            texts = pc.replace_substring_regex(as_texts(column), r"""(?s)^\[['"].*['"]\]$""", ",")
            for rank, separator in enumerate(LIST_SEPARATORS[: len(self._counts)]):
                if pc.match_substring(texts, separator).true_count:
                    self.separator, self._counts = separator, dict(list(self._counts.items())[: rank + 1])
                    break
        for candidate, counts in self._counts.items():
            counts.add(as_items(column, candidate)[1])

    @property
    def counts(self) -> _Counts:
        return self._counts[self.separator or LIST_SEPARATORS[0]]


class ColumnChoice:
    """A column choice reads a column in the first pass, and then gives its encoder."""

    def __init__(
        self, table: Table, position: int, job: ImportJob, named: str | None = None, like: Encoding | None = None
    ) -> None:
        """`named` is `category`, `list` or `text` if an option says so. `like` is the encoding to follow."""
        config, self._words_are_gaps, self._warn = job.config, job.in_schema, job.warn_once
        self.position, self._table, self._config, self._named, self._like = position, table, config, named, like
        self.kind: str | None = like["kind"] if like else named
        """What the cells look like, or None before that is judged. Without an option they are not read that way."""
        self._is_active = bool(config.encode_all or named or like)
        self._profile = ColumnProfile(table, position, named == "category")
        self._categories, self._items, self._width = _Counts(), _Items(), 0
        self._notations: Notations | None = None

    def add(self, column: pa.Array, lines: np.ndarray) -> None:
        is_nested = pa.types.is_large_list(column.type)
        if not (self._is_active or is_nested):
            self._profile.add(column, lines)
        if self.kind is None and (self._is_active or is_nested or self._profile.num_words):
            self.kind = apparent_kind(column, self._table.decimal, self._config.date_format)
        if self._is_active:
            self._add_as(self.kind, column, lines, is_nested)

    def _add_as(self, kind: str | None, column: pa.Array, lines: np.ndarray, is_nested: bool) -> None:
        if is_nested and kind not in ("list", "vector"):
            if self._like or self._named:
                raise InputError(f"{self._place()} holds lists, so it cannot be read as a {kind}.")
        elif kind in ("date", "amount"):
            self._notations = self._notations or self._new_notations(str(kind))
            self._notations.add(column, lines)
        elif kind == "vector":
            self._width = len(as_vectors(self._table, self.position, column, lines, self._width))
        elif kind != "text":
            if kind == "list":
                self._items.add(column)
            if not is_nested and self._like is None and self._named != "list":
                self._profile.add(column, lines)
                if self._config.encode_all and self._profile.num_words:
                    self._categories.add(as_texts(column))

    def encoder(self) -> Encoder | None:
        """Returns None for a column that is left out."""
        like, notation = self._like or {}, None
        if self._notations is not None:
            notation = self._notations.chosen(like.get("format") or like.get("decimal"))
        elif self.kind == "list":
            notation = like.get("separator") or self._items.separator
        elif self.kind == "text":
            notation = self._text_model()
        encoding = like or self._encoding(notation)
        name = {"column": self._table.names[self.position].casefold()}
        return (
            Encoder(self._table, self.position, name | encoding, notation, self._words_are_gaps) if encoding else None
        )

    def _text_model(self) -> str | None:
        """With `--like`, the option can only say where that dataset's model is now."""
        given = self._config.text_model
        if self._like is not None and ("model" in self._like) != (given is not None):
            stored = f"the model {shown(self._like['model'])}; name it in" if given is None else "no model; leave out"
            raise InputError(f"{self._place()} was encoded for --like with {stored} --text-model.")
        if self._like is not None and Path(self._like.get("model", "")).name != Path(given or "").name:
            self._warn(
                f"--like used the text model {shown(self._like['model'])}; check that {shown(given)} is the same"
            )
        return given

    def _encoding(self, notation: str | None) -> Encoding | None:
        """Chooses the encoding. Statistics that must leave out the test rows are put in later."""
        config, counts = self._config, self._items.counts
        if self._notations is not None:
            # Cells that read the same in several notations say nothing about how to read new data.
            proven = notation if len(self._notations.fitting) == 1 else ""
            if self.kind == "date":
                return {"kind": "date", "format": proven}
            return {"kind": "amount", "unit": self._notations.unit or "", "decimal": proven}
        if self._named == "text":
            return text_encoding(notation)
        if self._width:
            return {"kind": "vector", "width": self._width}
        if self._named == "list":
            if counts.overflowed:
                raise InputError(f"{self._place()} has over {MOST_CHOSEN_CATEGORIES:,} items, which is the limit.")
            return {"kind": "list", "separator": notation, "values": sorted(counts.of_value)}
        if items := counts.frequent():
            return {"kind": "list", "separator": notation} | items
        fill = 0.0 if config.fills_late or config.encode_all else config.fill_missing
        if encoding := self._profile.encoding(
            config.standardize, None if fill is None else float(fill), self._words_are_gaps
        ):
            return encoding
        categories = self._categories.frequent()
        return categories and {"kind": "category"} | categories

    def _new_notations(self, kind: str) -> Notations:
        config, like = self._config, self._like or {}
        if kind == "date":
            formats = [config.date_format, like.get("format"), *DATE_FORMATS]
            return Notations(
                self._table, self.position, kind, list(dict.fromkeys(filter(None, formats))), stated=config.date_format
            )
        return Notations(self._table, self.position, kind, list(config.decimal or ".,"), like.get("unit"))

    def _place(self) -> str:
        return f"{self._table.path}, column {self._table.label(self.position)}"


def advice(
    table: Table, choices: Sequence[ColumnChoice], encodings: dict[int, Encoding], is_all_on: bool, offers_text: bool
) -> list[str]:
    """Names the option that would make more of each column that was left out, or was taken for categories."""
    columns: dict[str, list[int]] = {}
    for choice in choices:
        used, kind = encodings.get(choice.position, {}).get("kind"), choice.kind
        if kind in ("date", "amount", "vector") and used in (None, "category") and not is_all_on:
            columns.setdefault(f"--encode-all reads {kind}s", []).append(choice.position)
        elif kind == "list" and used != "list":
            columns.setdefault("--list-columns reads lists", []).append(choice.position)
        elif kind == "other" and used is None:
            cure = (
                "--text-columns reads words, and " * offers_text
                + "--categorical-columns reads any values as categories"
            )
            columns.setdefault(cure, []).append(choice.position)
    return [f"{cure}, as in {table.labels(positions)}" for cure, positions in columns.items()]
