"""The file of `--features`: an array or a table with a row for each node, or JSON lists of active columns."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.core._files import check_room
from fast_trainer.data._arrays import offsets_of, rows_per_chunk
from fast_trainer.data._features import MAX_FEATURES, Features, check_table
from fast_trainer.data._ragged import Ragged
from fast_trainer.data._texts import ABSENT
from fast_trainer.importers._ids import ID_NAMES, IdIndex, UnknownIds
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.tables._cells import numbers_only
from fast_trainer.importers.tables._open import is_text, map_if_array

MAX_JSON_CHARS = 256 << 20


class NodeFile(Protocol):
    """A node file gives data for each node, either in the nodes' order or under their ids."""

    def count_rows(self) -> int | None:
        """Returns the number of rows, or None for a file that names its ids."""

    def join(self, index: IdIndex) -> None:
        """Reconciles the file with the index: its ids are looked up or added, or its row count may be checked."""


class FeatureFile(NodeFile, Protocol):
    """A feature file is a node file that gives features."""

    def features(self, index: IdIndex, num_listed: int) -> Features | None:
        """Writes the features. A file without ids covers the first `num_listed` nodes, and later nodes get zeros."""


def open_features(path: Path, job: ImportJob) -> FeatureFile:
    array = map_if_array(path, job.scratch)
    if array is not None:
        return _ArrayFeatures(path, array, job)
    is_json = is_text(path, job.scratch) and _is_json(path, job)
    return _ActiveColumns(path, job) if is_json else _TableFeatures(path, job)


def _is_json(path: Path, job: ImportJob) -> bool:
    with job.open_text(path, warns=False) as stream:
        return stream.read(4096).lstrip().startswith(("{", "["))


def wrong_row_count(path: Path, num_rows: int, index: IdIndex, num_listed: int) -> InputError:
    return InputError(
        f"{path} has {num_rows:,} rows, but needs one for each of the {num_listed:,} nodes in {index.origin}."
    )


class _ArrayFeatures:
    """This feature file is an array with a row for each node."""

    def __init__(self, path: Path, array: np.ndarray, job: ImportJob) -> None:
        self._path, self._job = path, job
        self._array = check_table(array, len(array) if array.ndim else 1, str(path))

    def count_rows(self) -> int:
        return len(self._array)

    def join(self, index: IdIndex) -> None:
        if len(self._array) != len(index):
            raise wrong_row_count(self._path, len(self._array), index, len(index))

    def features(self, index: IdIndex, num_listed: int) -> Features | None:
        self._job.notes.append(f"features: {self._path} (an array), a row for each node")
        return self._job.features.write_array(self._array, num_listed, str(self._path), len(index))


class _TableFeatures:
    """This feature file is a table of numbers with a row for each node."""

    def __init__(self, path: Path, job: ImportJob) -> None:
        self._job = job
        self._table = table = job.open_table(path, holds="features")
        if (column := table.find(*ID_NAMES)) is not None:
            raise InputError(
                f"{path} has the id column {table.label(column)}, but --features takes only numbers, in the order "
                "of the nodes; pass this table as --nodes."
            )
        self._columns = [column for column in range(len(table.names)) if not table.is_row_counter(column)]
        self._lines, self._rows_before = np.zeros(0, np.int64), 0

    def count_rows(self) -> int:
        return self._table.count_rows()

    def join(self, index: IdIndex) -> None:
        pass

    def features(self, index: IdIndex, num_listed: int) -> Features | None:
        table = self._table
        features = self._job.features.write(self._chunks(index, num_listed), self._place, len(index))
        self._job.notes.append(f"features: {table.path} ({table.description()}), a row for each node")
        return features

    def _place(self, row: int, column: int) -> str:
        return self._table.place(self._lines[row - self._rows_before], self._columns[column])

    def _chunks(self, index: IdIndex, num_listed: int) -> Iterator[np.ndarray]:
        for chunk in self._table.chunks(self._columns):
            self._lines = chunk.lines
            pairs = zip(self._columns, chunk.columns, strict=True)
            yield np.stack([numbers_only(self._table, position, column, chunk.lines) for position, column in pairs]).T
            self._rows_before += len(chunk.lines)
        if self._rows_before != num_listed:
            raise wrong_row_count(self._table.path, self._rows_before, index, num_listed)


class _ActiveColumns:
    """This feature file is JSON that lists the columns that are 1 for each node.

    It is `{"id": [3, 17], ...}`, or a list of such lists in the order of the nodes.
    """

    def __init__(self, path: Path, job: ImportJob) -> None:
        self._path, self._job = path, job
        document = _load_json(path, job)
        self._keys = None
        if isinstance(document, tuple):
            self._keys = pa.array([key.strip().encode(errors="replace") for key, _ in document], pa.large_string())
        lists = document if self._keys is None else [value for _, value in document]
        for row, active in enumerate(lists):
            if type(active) is not list or not all(type(c) is int and 0 <= c < MAX_FEATURES for c in active):
                raise InputError(
                    f"{self._place(row)} holds {shown(active) if _is_flat(active) else 'nested values'}, "
                    f"but must list active columns: whole numbers from 0 to {MAX_FEATURES - 1:,}."
                )
        counts = np.array(list(map(len, lists)), np.int64)
        self._active = Ragged(offsets_of(counts), np.fromiter(chain.from_iterable(lists), np.int32, counts.sum()))
        if self._active.values.max(initial=0) <= 1 and counts.max(initial=0) > 2:
            raise InputError(f"{path} holds vectors of 0 and 1, but must list the positions of the ones; or save .npy.")

    def count_rows(self) -> int | None:
        return len(self._active) if self._keys is None else None

    def join(self, index: IdIndex) -> None:
        if self._keys is not None:
            unknown = UnknownIds(index, self._job.config.dangling, "feature list(s)")
            unknown.resolve([self._keys], lambda row: str(self._path))
            unknown.finish(self._job.notes)
        elif len(self._active) != len(index):
            raise wrong_row_count(self._path, len(self._active), index, len(index))

    def features(self, index: IdIndex, num_listed: int) -> Features | None:
        nodes = np.arange(num_listed) if self._keys is None else index.find(self._keys)
        rows = np.flatnonzero(nodes != ABSENT)
        row_of_node = np.full(len(index), ABSENT)
        row_of_node[nodes[rows]] = rows
        if (repeated := rows[row_of_node[nodes[rows]] != rows]).size:
            raise InputError(f"{self._place(repeated[0])} is given twice; keep one.")
        width = int(self._active.values.max(initial=-1)) + 1
        check_room(len(index) * width * 2, self._job.scratch, f"{self._path}, as {width:,} dense columns,")
        absent = len(index) - len(rows)
        self._job.notes.append(
            f"features: {self._path} (lists of active columns)" + (f"; {absent:,} node(s) have none" if absent else "")
        )
        return self._job.features.write(self._dense(row_of_node, width), lambda row, column: self._place(row))

    def _dense(self, row_of_node: np.ndarray, width: int) -> Iterator[np.ndarray]:
        step = rows_per_chunk(4 * width)
        for start in range(0, len(row_of_node), step):
            rows = row_of_node[start : start + step]
            active, dense = self._active.take(rows[rows != ABSENT]), np.zeros((len(rows), width), np.float32)
            dense[np.repeat(np.flatnonzero(rows != ABSENT), np.diff(active.offsets)), active.values] = 1
            yield dense

    def _place(self, row: int) -> str:
        return f"{self._path}: " + (f"list {row}" if self._keys is None else f"the id {shown(self._keys[row].as_py())}")


def _is_flat(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return not any(isinstance(item, list | tuple) for item in items)


def _load_json(path: Path, job: ImportJob) -> Any:
    """Reads a JSON file. An object comes back as a tuple of its pairs, so that a repeated key is not lost."""
    too_large = InputError(f"{path} is over {MAX_JSON_CHARS >> 20} MB, the limit for JSON; save the features as .npy.")
    if path.stat().st_size > 4 * MAX_JSON_CHARS:
        raise too_large
    with job.open_text(path) as stream:
        text = stream.read(MAX_JSON_CHARS + 1)
    if len(text) > MAX_JSON_CHARS:
        raise too_large
    try:
        return json.loads(text, object_pairs_hook=tuple)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply; the limit is two levels, ids and their lists.") from None
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {first_line(error)}.") from error
