"""Looks up the ids that rows name, and explains those that the nodes lack."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._texts import ABSENT
from fast_trainer.importers._ids import IdIndex
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.tables._cells import without_zero_fractions

_IDS_KEPT = 1000


@dataclass
class UnknownIds:
    """This applies the `--dangling` rule to ids that the index lacks, and counts the rows that have them.

    Its messages advise `--dangling` only where nothing suggests that the ids were misread.
    """

    index: IdIndex
    policy: str
    what: str
    """This is what messages call the rows, such as "edge(s)"."""
    rules: str = "--dangling drop or --dangling add"
    """These are the rules that the user may choose for such rows."""
    other_cure: str = ""
    """This is what else the caller suspects if no row is known."""
    count: int = 0
    _num_known: int = 0
    _first_place: str = ""
    _first_id: str = ""
    _sample: pa.Array | None = None

    def resolve(
        self, columns: list[pa.Array], place_of_row: Callable[[int], str]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns the numbers of each column's ids, and a mask of the rows to keep."""
        everything = np.ones(len(columns[0]), bool)
        if self.index.origin is None:
            return _add_by_row(self.index, columns), everything
        numbers = [self.index.find(texts) for texts in columns]
        known = np.logical_and.reduce([found != ABSENT for found in numbers])
        self._num_known += sum(int(np.count_nonzero(found != ABSENT)) for found in numbers)
        if (guess := self.index.guess) is not None:
            for texts, found in zip(columns, numbers, strict=True):
                is_row = (found != ABSENT) & (found < guess.count)
                guess.note(found[is_row])
                guess.note(_whole_numbers(texts.filter(~is_row)))
        if known.all():
            return numbers, known
        if self.count == 0:
            row = int(np.argmin(known))
            self._first_place = place_of_row(row)
            self._first_id = next(
                texts[row].as_py() for texts, found in zip(columns, numbers, strict=True) if found[row] == ABSENT
            )
            self._sample = pa.concat_arrays([texts[max(0, row - _IDS_KEPT) : row + _IDS_KEPT] for texts in columns])
        self.count += int(np.count_nonzero(~known))
        if self.policy != "add":
            return numbers, known
        for texts, found in zip(columns, numbers, strict=True):
            found[found == ABSENT] = self.index.add(texts.filter(found == ABSENT))
        return numbers, everything

    def finish(self, job: ImportJob) -> None:
        if self.count == 0:
            return
        first = f"{self._first_place}, {shown(self._first_id)}"
        problem = f"{self.count:,} {self.what} name an id that is not in {self.index.origin} (the first: {first})"
        guess, suspicion = self.index.guess, self._suspicion()
        if guess is not None and (self.policy == "error" or guess.is_off_by_one):
            raise InputError(f"{problem}; {guess.cure()}.")
        if self.policy == "error":
            cure = suspicion or f"if those ids are right and the nodes lack them, pass {self.rules}"
            raise InputError(f"{problem}; {cure}.")
        outcome = f"{problem}: {'their ids were added as nodes' if self.policy == 'add' else 'they were dropped'}"
        job.notes.append(outcome)
        if suspicion and guess is None:
            job.warnings.append(f"{outcome}, but {suspicion}")

    def _suspicion(self) -> str | None:
        if (column := self.index.better_column(self._sample)) is not None:
            return f"its column {column} has those ids; if that is the id column, pass --id-column {column}"
        text = self._first_id
        for spelling in (text.lower(), text.upper(), text.title(), text.lstrip("0")):
            if spelling != text and spelling in self.index:
                return f"the nodes have {shown(spelling)}; ids are compared as written, so spell each in one way"
        if self._num_known == 0 and self.count > 1:
            return f"none of the ids is there; check that both files hold the same kind of id{self.other_cure}"
        return None


def _whole_numbers(texts: pa.Array) -> np.ndarray:
    texts = without_zero_fractions(texts)
    return texts.filter(pc.match_substring_regex(texts, r"^(0|[1-9][0-9]{0,17})$")).cast(pa.int64()).to_numpy()


def _add_by_row(index: IdIndex, columns: list[pa.Array]) -> list[np.ndarray]:
    """Adds ids row by row, so that their numbers do not depend on where chunks end."""
    count = len(columns[0])
    order = np.arange(len(columns) * count).reshape(len(columns), count).T.reshape(-1)
    return list(index.add(pa.concat_arrays(columns).take(order)).reshape(count, len(columns)).T)
