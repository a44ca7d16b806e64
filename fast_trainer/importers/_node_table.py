import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fast_trainer.core._errors import InputError
from fast_trainer.data._arrays import rows_per_chunk
from fast_trainer.data._features import Encoding, Features, encoded_width
from fast_trainer.data._labels import Labels
from fast_trainer.data._splits import STANDARD_SPLITS, split_name
from fast_trainer.importers._columns import ColumnProfile, encode
from fast_trainer.importers._ids import ID_NAMES
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._keyed_rows import KeyedRows
from fast_trainer.importers._label_columns import CodedColumn, LabelColumns, splits_from_column
from fast_trainer.importers.tables._cells import NO_VALUE
from fast_trainer.importers.tables._table import Chunk, Table, plain_name

_ROLES = {"number": "numbers", "boolean": "booleans", "category": "categories"}


def names_an_id(row: Sequence[str]) -> bool:
    return plain_name(row[0]) in ID_NAMES or (len(row) > 1 and not row[0] and plain_name(row[1]) in ID_NAMES)


def _after_row_counter(table: Table, taken: Sequence[int]) -> int | None:
    """Returns 1 if a column such as `user_id` follows pandas' index, which is then only a row counter."""
    follows_counter = table.is_row_counter(0) and len(table.names) > 1 and 1 not in taken
    return 1 if follows_counter and re.search(r"((?i:[\W_]id)|I[dD])$", table.names[1]) else None


def id_column_of(table: Table, wanted: str | None, taken: Sequence[int] = ()) -> int:
    if wanted is not None:
        return table.column(wanted, "--id-column")
    named = table.find(*ID_NAMES)
    if named is not None and named not in taken:
        return named
    first = next((column for column in range(len(table.names)) if column not in taken), None)
    if first is None:
        raise InputError(f"{table.path} has no column left for the ids; check --id-column.")
    return _after_row_counter(table, taken) or first


class NodeTable:
    """A node table has a row for each node, and is read in two passes.

    The first reads ids, labels and splits, and profiles the other columns. The second encodes those as features.
    """

    def __init__(self, path: Path, job: ImportJob) -> None:
        config, self._job = job.config, job
        label_column = config.label_column if config.labels is None else None
        named = (config.id_column, label_column, config.split_column, config.categorical_columns, config.ignore_columns)
        self._table = table = job.open_table(
            path, named, names_an_id, header=config.node_header, header_flag="node-header", holds="nodes"
        )
        self._label_columns = table.columns(label_column, "--label-column")
        self._split_columns = table.columns(config.split_column, "--split-column")[:1]
        self._ignored = table.columns(config.ignore_columns, "--ignore-columns")
        taken = [*self._label_columns, *self._split_columns]
        self.rows = KeyedRows(table, id_column_of(table, config.id_column, taken))
        if len({self.rows.id_column, *taken}) <= len(taken):
            raise InputError(f"{path}: the id, label and split must be different columns.")
        self.labels: Labels | None = None
        self.splits: dict[str, np.ndarray] = {}
        self.encodings: dict[int, Encoding] = {}
        self._read()

    def features(self, num_nodes: int) -> Features | None:
        """Writes the features. Nodes that the table does not list get zeros."""
        if not self.encodings:
            return None
        owners = [column for column, encoding in self.encodings.items() for _ in range(encoded_width(encoding))]
        return self._job.features.write(
            self._encoded(len(owners)),
            lambda row, column: self._table.place(self.rows.lines[row], owners[column]),
            num_nodes,
        )

    def _read(self) -> None:
        table, config = self._table, self._job.config
        profiles = self._new_profiles()
        labels = LabelColumns(table, self._label_columns, config) if self._label_columns else None
        splits = [CodedColumn(table, column) for column in self._split_columns or self._columns_called_split()]
        readers: list[ColumnProfile | CodedColumn] = [*profiles, *splits]
        for chunk in self.rows.first_pass([*(reader.position for reader in readers), *self._label_columns]):
            for reader, column in zip(readers, chunk.columns, strict=False):
                reader.add(column, chunk.lines)
            if labels is not None:
                labels.add(Chunk(chunk.columns[len(readers) :], chunk.lines))
        if len(self.rows.index) == 0:
            raise InputError(f"{table.path} has no rows.")

        self.labels = labels.finish() if labels else None
        for column in splits:
            self._take_splits(column)
        profiles = [profile for profile in profiles if profile.position not in self._split_columns]
        for profile in profiles:
            if (encoding := profile.encoding(config.standardize, config.fill_missing)) is not None:
                self.encodings[profile.position] = encoding
        self.rows.check_repeats([*self.encodings, *self._label_columns, *self._split_columns], self._job.warnings)
        self._describe([profile.position for profile in profiles if profile.position not in self.encodings])

    def _new_profiles(self) -> list[ColumnProfile]:
        table, config = self._table, self._job.config
        categorical = table.columns(config.categorical_columns, "--categorical-columns")
        taken = {self.rows.id_column, *self._label_columns, *self._split_columns, *self._ignored}
        columns = [c for c in range(len(table.names)) if c not in taken and not table.is_row_counter(c)]
        return [] if config.features else [ColumnProfile(table, column, column in categorical) for column in columns]

    def _columns_called_split(self) -> list[int]:
        column = self._table.find("split")
        is_taken = column in (self.rows.id_column, *self._label_columns, *self._ignored)
        return [] if column is None or is_taken else [column]

    def _take_splits(self, column: CodedColumn) -> None:
        """Reads the splits. A column that is merely called `split` counts only if it holds just the standard names."""
        if self._split_columns:
            self.splits = splits_from_column(column)
        elif column.holds_only(lambda text: text.lower() in NO_VALUE or split_name(text) in STANDARD_SPLITS):
            self.splits, self._split_columns = splits_from_column(column), [column.position]

    def _describe(self, left_out: list[int]) -> None:
        table = self._table
        roles = {"id": [self.rows.id_column], "label": self._label_columns, "split": self._split_columns}
        for kind, role in _ROLES.items():
            role += " (standardised)" if kind == "number" and self._job.config.standardize else ""
            roles[role] = [column for column, encoding in self.encodings.items() if encoding["kind"] == kind]
        roles["left out as free text or empty"] = left_out
        described = {column for columns in roles.values() for column in columns}
        roles["unused"] = [column for column in range(len(table.names)) if column not in described]
        listed = "; ".join(f"{role}: {table.labels(columns)}" for role, columns in roles.items() if columns)
        self._job.notes.append(f"nodes: {table.path} ({table.description()}): {listed}")

    def _encoded(self, width: int) -> Iterator[np.ndarray]:
        fill, step = self._job.config.fill_missing, rows_per_chunk(8 * width)
        for chunk in self.rows.later_pass(list(self.encodings)):
            for start in range(0, len(chunk.lines), step):
                part = slice(start, start + step)
                columns = [
                    encode(self._table, position, encoding, column[part], chunk.lines[part], fill)
                    for (position, encoding), column in zip(self.encodings.items(), chunk.columns, strict=True)
                ]
                yield np.concatenate(columns, dtype=np.float64).T
