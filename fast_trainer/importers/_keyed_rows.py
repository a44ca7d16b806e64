"""Tables with a row for each id, in which an id may be repeated only with the same values."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import xxhash

from fast_trainer.core._errors import InputError
from fast_trainer.data._texts import first_occurrences
from fast_trainer.importers._ids import IdIndex, counted_ids, id_cells
from fast_trainer.importers.tables._cells import as_numbers, as_texts
from fast_trainer.importers.tables._table import Chunk, Table, plain_name

_TOTALS = ("total", "totals", "grandtotal", "sum")


class KeyedRows:
    """This reads a table and yields only the first row of each id. The first pass numbers the ids in row order."""

    def __init__(self, table: Table, id_column: int | None) -> None:
        """Without an id column, the ids are the rows' numbers."""
        self.table, self.id_column, self.index = table, id_column, IdIndex()
        self.lines = np.zeros(0, np.int64)
        """The line of each id's first row, after the first pass."""
        self._repeated = np.zeros(0, np.int64)

    def first_pass(self, columns: Sequence[int]) -> Iterator[Chunk]:
        lines, repeated = [self.lines], [self._repeated]
        for chunk in self.table.chunks([self.id_column or 0, *columns]):
            count_before = len(self.index)
            if self.id_column is None:
                numbers = self.index.add(counted_ids(count_before, len(chunk.lines)))
            else:
                numbers = self.index.add(id_cells(self.table, self.id_column, chunk.columns[0], chunk.lines))
            is_first = first_occurrences(numbers, count_before)
            lines.append(chunk.lines[is_first])
            repeated.append(numbers[~is_first])
            if is_first.any():
                yield Chunk(chunk.columns[1:], chunk.lines).filter(is_first)
        self.lines, self._repeated = np.concatenate(lines), np.concatenate(repeated)
        self.index.origin = str(self.table.path)

    def later_pass(self, columns: Sequence[int]) -> Iterator[Chunk]:
        for chunk in self.table.chunks(columns):
            if len(self._repeated):
                nearest = np.minimum(np.searchsorted(self.lines, chunk.lines), len(self.lines) - 1)
                chunk = chunk.filter(self.lines[nearest] == chunk.lines)
            if len(chunk.lines):
                yield chunk

    def check(self, used_columns: Sequence[int], warnings: list[str]) -> None:
        """Warns of a last row of totals, and of repeated rows that agree in `used_columns`. Others are an error."""
        if len(self.index) and plain_name(last_id := self.index.text(len(self.index) - 1)) in _TOTALS:
            place = self.table.place(self.lines[-1])
            warnings.append(f"{place}: {last_id} counts as a node; delete the row if it sums the others")
        if len(self._repeated) == 0 or self.id_column is None:
            return
        table, is_repeated = self.table, np.zeros(len(self.index), bool)
        is_repeated[self._repeated] = True
        digests: dict[int, int] = {}
        for chunk in table.chunks([self.id_column, *used_columns]) if used_columns else ():
            numbers = self.index.find(as_texts(chunk.columns[0]))
            chunk = chunk.filter(is_repeated[numbers])
            rows = zip(*(self._meanings(column) for column in chunk.columns[1:]), strict=True)
            for number, line, row in zip(numbers[is_repeated[numbers]].tolist(), chunk.lines, rows, strict=True):
                digest = xxhash.xxh3_64_intdigest(repr(row).encode())
                if digests.setdefault(number, digest) != digest:
                    raise InputError(
                        f"{table.path}: the id {self.index.text(number)} is on {table.line_word} {self.lines[number]} "
                        f"and, with other values, on {table.line_word} {line}; keep one, or check that column "
                        f"{table.label(self.id_column)} holds the ids (--id-column)."
                    )
        first = self._repeated[0]
        warnings.append(
            f"{table.path} repeats {len(self._repeated):,} row(s), which count once "
            f"(the first is the id {self.index.text(first)} of {table.line_word} {self.lines[first]})"
        )

    def _meanings(self, column: pa.Array) -> list[object]:
        """Returns each cell as a number if it is one, so that `1` and `1.0` agree."""
        if pa.types.is_large_list(column.type):
            return column.to_pylist()
        numbers, is_word = as_numbers(column, self.table.decimal)
        texts = as_texts(column).to_pylist()
        return [text if word else number for text, word, number in zip(texts, is_word, numbers.tolist(), strict=True)]
