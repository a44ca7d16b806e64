"""The file of `--labels`: an array or a table with a row for each node, or a table of ids and labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fast_trainer.core._errors import InputError
from fast_trainer.data._labels import Labels
from fast_trainer.data._texts import ABSENT, to_arrow
from fast_trainer.importers._feature_file import wrong_row_count
from fast_trainer.importers._ids import ID_NAMES, IdIndex, UnknownIds
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._keyed_rows import KeyedRows
from fast_trainer.importers._label_columns import LabelColumns, labels_from_file_array
from fast_trainer.importers._node_table import id_column_of, names_an_id
from fast_trainer.importers.tables._cells import as_numbers, as_texts
from fast_trainer.importers.tables._open import map_if_array
from fast_trainer.importers.tables._table import Table, plain_name

_LABEL_NAMES = ("label", "labels", "class", "target", "category")


def _is_label_header(row: Sequence[str]) -> bool:
    return names_an_id(row) or plain_name(row[-1]) in _LABEL_NAMES


class LabelFile:
    """A label file is the node file that `--labels` names."""

    def __init__(self, path: Path, job: ImportJob) -> None:
        self._path, self._job = path, job
        self._keys: pa.Array | None = None
        self._lines, self._body = np.zeros(0, np.int64), range(0)
        array = map_if_array(path, job.scratch)
        if array is None:
            self._labels, self._num_rows = self._read_table()
        else:
            self._num_rows = len(array) if array.ndim else 0
            self._labels = labels_from_file_array(array, self._num_rows, str(path), job.config)
            job.notes.append(f"labels: {path} (an array), a row for each node")

    def count_rows(self) -> int | None:
        if (gaps := np.flatnonzero(np.diff(self._lines) > 1)).size:
            raise InputError(
                f"{self._path}, line {self._lines[gaps[0]] + 1}: a blank line could be nothing, or a node without "
                "a label; delete it, or give the nodes with --nodes or --features."
            )
        return self._num_rows if self._keys is None else None

    def join(self, index: IdIndex) -> None:
        if self._keys is not None:
            unknown = UnknownIds(index, self._job.config.dangling, "label row(s)")
            unknown.resolve([self._keys], self._place_of_row)
            unknown.finish(self._job.notes)

    def labels(self, index: IdIndex, num_listed: int) -> Labels | None:
        if self._keys is not None:
            nodes = index.find(self._keys)
        elif self._num_rows == num_listed:
            nodes = np.arange(num_listed)
        elif len(self._body) == num_listed:
            nodes = self._lines - self._body.start  # The blank lines are nodes without labels.
        else:
            raise wrong_row_count(self._path, self._num_rows, index, num_listed)
        return self._labels and self._labels.spread(np.flatnonzero(nodes != ABSENT), nodes[nodes != ABSENT], len(index))

    def _read_table(self) -> tuple[Labels | None, int]:
        job, config = self._job, self._job.config
        table = job.open_table(self._path, (config.label_column,), _is_label_header, holds="labels")
        chosen = table.columns(config.label_column, "--label-column")
        id_column = self._id_column(table, chosen)
        positions = chosen or [c for c in range(len(table.names)) if c != id_column and not table.is_row_counter(c)]
        if not positions:
            raise InputError(f"{table.path} has no column of labels.")
        columns = LabelColumns(table, positions, config)
        if id_column is None:
            num_rows = self._read_rows(table, positions, columns)
        else:
            rows = KeyedRows(table, id_column)
            for chunk in rows.first_pass(positions):
                columns.add(chunk)
            rows.check_repeats(positions, job.warnings)
            self._keys, num_rows = to_arrow(rows.index.release()), len(rows.lines)
            self._place_of_row = lambda row: table.place(int(rows.lines[row]))
        keyed = "a row for each node" if id_column is None else f"id: {table.label(id_column)}"
        job.notes.append(f"labels: {table.path} ({table.description()}): {keyed}; label: {table.labels(positions)}")
        return columns.finish(), num_rows

    def _read_rows(self, table: Table, positions: list[int], columns: LabelColumns) -> int:
        lines = [self._lines]
        for chunk in table.chunks(positions):
            columns.add(chunk)
            lines.append(chunk.lines)
        self._lines, self._body = np.concatenate(lines), table.body_lines
        return len(self._lines)

    def _id_column(self, table: Table, label_columns: list[int]) -> int | None:
        wanted = self._job.config.id_column
        if wanted is not None and (self._job.config.nodes is None or table.find(plain_name(wanted)) is not None):
            return table.column(wanted, "--id-column")
        named = table.find(*ID_NAMES)
        if named is not None or len(table.names) == 1 or 0 in label_columns:
            return named
        # Labels repeat and targets have fractions; ids do neither.
        for chunk in table.chunks([0]):
            numbers, _ = as_numbers(chunk.columns[0], table.decimal)
            is_distinct = len(pc.unique(as_texts(chunk.columns[0]))) > max(2, 0.9 * len(numbers))
            return id_column_of(table, None, label_columns) if is_distinct and not (numbers % 1 > 0).any() else None
        return None
