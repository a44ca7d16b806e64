"""The user's ids, and the numbers that stand for them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._ragged import Ragged
from fast_trainer.data._texts import ABSENT, TextNumbers, to_ragged
from fast_trainer.importers.tables._cells import are_integers_with_fractions, as_texts, mask_of, without_zero_fractions
from fast_trainer.importers.tables._table import Table

ID_NAMES = ("id", "nodeid", "node", "nodeidx", "vertexid", "vertex", "nid")
_IDS_PER_CHUNK = 1 << 20


def id_cells(table: Table, position: int, column: pa.Array, lines: np.ndarray) -> pa.Array:
    texts = as_texts(column)
    empty = mask_of(pc.equal(pc.binary_length(texts), 0))
    if empty.any():
        raise InputError(
            f"{table.place(lines[np.argmax(empty)], position)}: the id is empty; fill it or delete the row."
        )
    return texts


class IdIndex:
    """An id index gives each of the user's ids a number.

    Ids are text and stay as written, except that `12.0` among whole numbers is `12`.
    """

    def __init__(self) -> None:
        self.origin: str | None = None
        """This names the source that lists all the ids. While it is None, any new id is accepted."""
        self._numbers = TextNumbers()
        self._strips_fractions: bool | None = None

    def __len__(self) -> int:
        return len(self._numbers)

    def __contains__(self, text: str) -> bool:
        return self.find(pa.array([text], pa.large_string()))[0] != ABSENT

    def text(self, number: int) -> str:
        return shown(self._numbers.text(int(number)))

    def add(self, texts: pa.Array) -> np.ndarray:
        if b"." not in (content := to_ragged(texts).values.tobytes()) and b"," not in content:
            return self._numbers.add(texts)
        # The first chunk with fractions decides for all later ones, so that one id never gets two spellings.
        if self._strips_fractions is None:
            self._strips_fractions = are_integers_with_fractions(texts)
        return self._numbers.add(without_zero_fractions(texts) if self._strips_fractions else texts)

    def add_row_numbers(self, count: int, origin: str) -> None:
        for start in range(0, count, _IDS_PER_CHUNK):
            self._numbers.add(as_texts(pa.array(np.arange(start, min(count, start + _IDS_PER_CHUNK)))))
        self.origin = origin

    def find(self, texts: pa.Array) -> np.ndarray:
        numbers = self._numbers.find(texts)
        if (unknown := numbers == ABSENT).any():
            numbers[unknown] = self._numbers.find(without_zero_fractions(texts.filter(unknown)))
        return numbers

    def sort_if_integers(self) -> np.ndarray | None:
        """Puts whole-number ids in ascending order, so that 0 to n - 1 keep their numbers.

        Returns each old number's new one, or None if nothing changed.
        """
        texts = self._numbers.release()
        renumbered = None
        if len(texts) and pc.match_substring_regex(texts, r"^(0|-?[1-9][0-9]{0,17})$").true_count == len(texts):
            order = np.argsort(texts.cast(pa.int64()).to_numpy())
            renumbered = np.empty_like(order)
            renumbered[order] = np.arange(len(order))
            texts = texts.take(order)
        self._numbers.add(texts)
        return renumbered

    def release(self) -> Ragged:
        return to_ragged(self._numbers.release())


@dataclass
class UnknownIds:
    """This applies the `--dangling` rule to ids that the index lacks, and counts the rows that have them."""

    index: IdIndex
    policy: str
    what: str
    """This is what messages call the rows, such as "edge(s)"."""
    count: int = 0
    _first: str = ""

    def resolve(
        self, columns: list[pa.Array], place_of_row: Callable[[int], str]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns the numbers of each column's ids, and a mask of the rows to keep."""
        everything = np.ones(len(columns[0]), bool)
        if self.index.origin is None:
            return _add_by_row(self.index, columns), everything
        numbers = [self.index.find(texts) for texts in columns]
        known = np.logical_and.reduce([found != ABSENT for found in numbers])
        if known.all():
            return numbers, known
        if self.count == 0:
            row = int(np.argmin(known))
            text = next(
                texts[row].as_py() for texts, found in zip(columns, numbers, strict=True) if found[row] == ABSENT
            )
            self._first = f"{place_of_row(row)}, {shown(text)}"
        self.count += int(np.count_nonzero(~known))
        if self.policy != "add":
            return numbers, known
        for texts, found in zip(columns, numbers, strict=True):
            found[found == ABSENT] = self.index.add(texts.filter(found == ABSENT))
        return numbers, everything

    def finish(self, notes: list[str]) -> None:
        if self.count == 0:
            return
        problem = f"{self.count:,} {self.what} name an id that is not in {self.index.origin} (the first: {self._first})"
        if self.policy == "error":
            raise InputError(f"{problem}; check --id-column, or pass --dangling drop or --dangling add.")
        notes.append(f"{problem}: {'their ids were added as nodes' if self.policy == 'add' else 'they were dropped'}")


def _add_by_row(index: IdIndex, columns: list[pa.Array]) -> list[np.ndarray]:
    """Adds ids row by row, so that their numbers do not depend on where chunks end."""
    count = len(columns[0])
    order = np.arange(len(columns) * count).reshape(len(columns), count).T.reshape(-1)
    return list(index.add(pa.concat_arrays(columns).take(order)).reshape(count, len(columns)).T)
