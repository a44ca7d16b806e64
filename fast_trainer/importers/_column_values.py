"""What the first rows of a table say about a column that may hold ids."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fast_trainer.data._texts import ABSENT
from fast_trainer.importers._ids import IdIndex
from fast_trainer.importers.tables._cells import as_booleans, as_numbers, as_texts
from fast_trainer.importers.tables._table import Table

_LEAST_ROWS = 64


class ColumnValues:
    """This holds some cells of a column, and computes each fact about them when it is first needed."""

    def __init__(self, cells: pa.Array, decimal: str) -> None:
        self.texts, self._decimal = as_texts(cells), decimal

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def distinct(self) -> pa.Array:
        return pc.unique(self.texts)

    @cached_property
    def _parsed(self) -> tuple[np.ndarray, np.ndarray]:
        return as_numbers(self.texts, self._decimal)

    @property
    def is_distinct(self) -> bool:
        return len(self.distinct) == len(self)

    @property
    def is_empty(self) -> bool:
        numbers, is_word = self._parsed
        return bool(np.isnan(numbers).all() and not is_word.any())

    @property
    def is_text(self) -> bool:
        """Whether there are words other than booleans, and at least as many of them as numbers."""
        numbers, is_word = self._parsed
        words = np.count_nonzero(is_word & np.isnan(as_booleans(self.texts))) if is_word.any() else 0
        return bool(words > 0 and words >= np.count_nonzero(~np.isnan(numbers)))

    @property
    def has_fractions(self) -> bool:
        numbers = self._parsed[0]
        return bool((numbers[np.isfinite(numbers)] % 1 > 0).any())

    @property
    def counts_rows(self) -> bool:
        """Whether the cells count up from 0 or 1."""
        return _counts_up(self._parsed[0])

    @property
    def is_numbering(self) -> bool:
        """Whether the distinct cells, once sorted, count up from 0 or 1."""
        return _counts_up(np.unique(self._parsed[0]))

    def share_in(self, other: "ColumnValues") -> float:
        """Returns the share of the distinct cells that `other` has too."""
        return pc.is_in(self.distinct, other.distinct).true_count / max(1, len(self.distinct))

    def share_known(self, index: IdIndex) -> float:
        return np.count_nonzero(index.find(self.texts) != ABSENT) / max(1, len(self))


def _counts_up(numbers: np.ndarray) -> bool:
    return len(numbers) > 0 and numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def first_values(
    table: Table, columns: Sequence[int], most_rows: int | None = None, missing: str | None = None
) -> dict[int, ColumnValues]:
    """Returns the first rows of some columns, in which cells equal to `missing` are empty."""
    cells = [[pa.array([], pa.large_string())] for _ in columns]
    for chunk in table.chunks(columns) if columns else ():
        for parts, column in zip(cells, chunk.columns, strict=True):
            texts = as_texts(column[:most_rows])
            parts.append(texts if missing is None else pc.if_else(pc.equal(texts, missing), "", texts))
        if sum(map(len, cells[0])) >= _LEAST_ROWS:
            break
    return {c: ColumnValues(pa.concat_arrays(parts), table.decimal) for c, parts in zip(columns, cells, strict=True)}
