from pathlib import Path

import numpy as np

from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._features import Encoding, Features
from fast_trainer.data._labels import Labels
from fast_trainer.data._splits import STANDARD_SPLITS, split_name
from fast_trainer.importers._column_choice import ColumnChoice, advice
from fast_trainer.importers._id_columns import id_column_of, names_an_id
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._keyed_rows import KeyedRows
from fast_trainer.importers._label_columns import CodedColumn, LabelColumns, splits_from_column
from fast_trainer.importers._like import Template
from fast_trainer.importers._table_features import TableFeatures
from fast_trainer.importers.tables._cells import NO_VALUE
from fast_trainer.importers.tables._neo4j import columns_of_kind
from fast_trainer.importers.tables._parquet_table import ParquetTable
from fast_trainer.importers.tables._table import Chunk

_ROLES = {"number": "numbers", "boolean": "booleans", "category": "categories"}
_ROLES |= {kind: f"{kind}s" for kind in ("date", "amount", "list", "vector")}


class NodeTable:
    """A node table has a row for each node, and is read in two passes.

    The first reads ids, labels and splits, and profiles the other columns. The second encodes those as features.
    Statistics that leave out the test rows take a pass between the two, once the splits are known.
    """

    def __init__(self, path: Path, job: ImportJob) -> None:
        config, self._job = job.config, job
        label_column = config.label_column if config.labels is None else None
        named = (config.id_column, label_column, config.split_column, config.categorical_columns, config.ignore_columns)
        self._template = Template.read(config.like) if config.like else None
        liked = [encoding["column"] for encoding in self._template.columns] if self._template else []
        self._table = table = job.open_table(
            path,
            (*named, config.list_columns, *liked),
            names_an_id,
            header=config.node_header,
            header_flag="node-header",
            holds="nodes",
        )
        self._label_columns = table.columns(label_column, "--label-column")
        self._split_columns = table.columns(config.split_column, "--split-column")[:1]
        taken = [*self._label_columns, *self._split_columns]
        self.rows = KeyedRows(table, id_column_of(table, config.id_column, taken))
        if len({self.rows.id_column, *taken}) <= len(taken):
            raise InputError(f"{path}: the id, label and split must be different columns.")
        if isinstance(table, ParquetTable) and (config.encode_all or config.list_columns or config.like):
            table.include_lists()
        self._ignored = table.columns(config.ignore_columns, "--ignore-columns")
        self._ignored += columns_of_kind(table.names, "ignore")
        self.labels: Labels | None = None
        self.splits: dict[str, np.ndarray] = {}
        self.encodings: dict[int, Encoding] = {}
        self._read()

    def features(self, num_nodes: int) -> Features | None:
        """Writes the features, or returns None and leaves them to the job if they must wait for the splits."""
        config, features = self._job.config, TableFeatures(self.rows, self._encoders, self._job)
        if not self._encoders:
            return None
        if config.fills_late or config.encode_all:
            self._job.after_splits.append(features.add_to)
            return None
        return features.write(num_nodes)

    def _read(self) -> None:
        table, config = self._table, self._job.config
        choices = self._new_choices()
        labels = LabelColumns(table, self._label_columns, config) if self._label_columns else None
        splits = [CodedColumn(table, column) for column in self._split_columns or self._columns_called_split()]
        readers: list[ColumnChoice | CodedColumn] = [*choices, *splits]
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
        choices = [choice for choice in choices if self._template or choice.position not in self._split_columns]
        self._encoders = [encoder for choice in choices if (encoder := choice.encoder()) is not None]
        self.encodings = {encoder.position: encoder.encoding for encoder in self._encoders}
        self.rows.check([*self.encodings, *self._label_columns, *self._split_columns], self._job.warnings)
        self._describe([choice.position for choice in choices if choice.position not in self.encodings])
        for encoder in self._encoders:
            if encoder.encoding["kind"] == "date" and encoder.notation not in (None, "ISO8601"):
                self._job.notes.append(f"the dates in {table.label(encoder.position)} are read as {encoder.notation}")
        if self._template is not None:
            self._job.notes.append(f"the columns are read as in {self._template.path}")
        elif not config.features:
            self._job.notes += advice(table, choices, self.encodings, config.encode_all)
            if isinstance(table, ParquetTable) and table.list_names:
                self._job.notes.append(f"--encode-all reads vectors and lists, as in {shown(table.list_names)[1:-1]}")

    def _new_choices(self) -> list[ColumnChoice]:
        table, config = self._table, self._job.config
        named = dict.fromkeys(table.columns(config.categorical_columns, "--categorical-columns"), "category")
        named |= dict.fromkeys(table.columns(config.list_columns, "--list-columns"), "list")
        taken = {self.rows.id_column, *self._label_columns, *self._split_columns, *self._ignored}
        if config.features:
            return []
        if self._template is None:
            columns = [c for c in range(len(table.names)) if c not in taken and not table.is_row_counter(c)]
            return [ColumnChoice(table, column, config, named.get(column)) for column in columns]
        choices = []
        for encoding in self._template.columns:
            if (column := self._template.position_in(table, encoding["column"])) in taken:
                raise InputError(
                    f"{table.path}: the column {table.label(column)} is a feature in {self._template.path}, but is "
                    "here the id, the label, the split or ignored; check --id-column and the other column options."
                )
            choices.append(ColumnChoice(table, column, config, like=encoding))
        return choices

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
