from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fast_trainer.core._errors import InputError, first_line
from fast_trainer.core._progress import progress_bar
from fast_trainer.importers.tables._table import Chunk, Expectation, Table, check_width, is_position

_CELLS_PER_CHUNK = 1 << 21
_READ_BUFFER_BYTES = 1 << 16


class ParquetTable(Table):
    """A table in a Parquet file."""

    has_header = True
    line_word = "row"

    def __init__(self, path: Path, stored_at: Path, expected: Expectation) -> None:
        """`stored_at` differs from `path` where that had to be unpacked."""
        self.path = path
        try:
            # Without these options a whole row group is read at once, and one may be the whole file.
            self._file = pyarrow.parquet.ParquetFile(stored_at, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
            schema = self._file.schema_arrow
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from error
        usable = [field.name for field in schema if not pa.types.is_nested(field.type)]
        self._stored_names = [name for name in usable if not name.startswith("__index_level_")]
        self._left_out = [name for name in schema.names if name not in usable]
        self.list_names = [field.name for field in schema if _is_flat_list(field.type)]
        """The columns of lists, which are not among `names` until `include_lists` is called."""
        self.names = [name.strip() for name in self._stored_names]
        check_width(path, len(self.names), expected.least_columns)
        self._num_plain = len(self.names)
        if len(set(usable)) < len(usable):
            raise InputError(f"{path} has two columns of the same name; rename one.")

    def include_lists(self) -> None:
        """Adds the columns of lists after the others, so that no column's position changes."""
        self._stored_names += self.list_names
        if len(set(self._stored_names)) < len(self._stored_names):
            raise InputError(f"{self.path} has two columns of the same name; rename one.")
        self.names += [name.strip() for name in self.list_names]
        self._left_out, self.list_names = [name for name in self._left_out if name not in self.list_names], []

    def column(self, wanted: str, flag: str) -> int:
        if is_position(wanted) and -self._num_plain <= int(wanted) < 0 and wanted.strip() not in self.names:
            return self._num_plain + int(wanted)
        return super().column(wanted, flag)

    def description(self) -> str:
        return "Parquet" + (f", nested column(s) {', '.join(self._left_out)} left out" if self._left_out else "")

    def count_rows(self) -> int:
        return self._file.metadata.num_rows

    def chunks(self, columns: Sequence[int]) -> Iterator[Chunk]:
        names = [self._stored_names[column] for column in columns]
        cells_per_row = len(names) + (self._items_per_row() if max(columns) >= self._num_plain else 0)
        batches = self._file.iter_batches(
            max(64, _CELLS_PER_CHUNK // cells_per_row), columns=list(dict.fromkeys(names)), use_threads=False
        )
        rows_read = 0
        with progress_bar(f"reading {self.path.name}", self.count_rows(), "row") as bar:
            try:
                for batch in batches:
                    yield Chunk([_plain(batch.column(name)) for name in names], rows_read + 1 + np.arange(len(batch)))
                    rows_read += len(batch)
                    bar.update(len(batch))
            except (pa.ArrowException, OSError) as error:
                raise self._damaged(error) from error

    def _items_per_row(self) -> int:
        """Estimates from the first row group how many values a row holds, with those in its lists."""
        if self._file.metadata.num_row_groups == 0:
            return 0
        group = self._file.metadata.row_group(0)
        return sum(group.column(number).num_values for number in range(group.num_columns)) // max(1, group.num_rows)

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.path} could not be read as Parquet ({first_line(error)}).")


def _is_flat_list(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and not pa.types.is_nested(kind.value_type)


def _plain(column: pa.Array) -> pa.Array:
    """Keeps numbers and booleans, and turns other values into text, also inside lists. Times become ISO 8601."""
    kind = column.type
    if _is_flat_list(kind):
        ends = np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy(), dtype=np.int64)
        return pa.LargeListArray.from_arrays(np.append(0, ends), _plain(column.flatten()))
    if pa.types.is_dictionary(kind):
        return _plain(column.dictionary_decode())
    if pa.types.is_float16(kind):
        return column.cast(pa.float32())
    if (
        pa.types.is_integer(kind)
        or pa.types.is_floating(kind)
        or pa.types.is_decimal(kind)
        or pa.types.is_boolean(kind)
    ):
        return column
    try:
        return pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        values = [value.hex() if isinstance(value, bytes) else value for value in column.to_pylist()]
        return pa.array([None if value is None else str(value) for value in values], pa.large_string())
