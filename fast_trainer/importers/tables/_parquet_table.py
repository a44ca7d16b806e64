from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fast_trainer.core._errors import InputError, first_line
from fast_trainer.core._progress import progress_bar
from fast_trainer.importers.tables._table import Chunk, Expectation, Table, check_width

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
        self.names = [name.strip() for name in self._stored_names]
        check_width(path, len(self.names), expected.least_columns)
        if len(set(usable)) < len(usable):
            raise InputError(f"{path} has two columns of the same name; rename one.")

    def description(self) -> str:
        return "Parquet" + (f", nested column(s) {', '.join(self._left_out)} left out" if self._left_out else "")

    def count_rows(self) -> int:
        return self._file.metadata.num_rows

    def chunks(self, columns: Sequence[int]) -> Iterator[Chunk]:
        names = [self._stored_names[column] for column in columns]
        batches = self._file.iter_batches(
            max(64, _CELLS_PER_CHUNK // len(names)), columns=list(dict.fromkeys(names)), use_threads=False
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

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.path} could not be read as Parquet ({first_line(error)}).")


def _plain(column: pa.Array) -> pa.Array:
    """Numbers and booleans as they are, and everything else as text."""
    kind = column.type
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
