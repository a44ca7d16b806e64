"""Text as Arrow holds it, as a dataset stores it, and numbered by the C++ core."""

import numpy as np
import pyarrow as pa

from fast_trainer import _native
from fast_trainer.data._ragged import Ragged

ABSENT = -1


def to_ragged(texts: pa.Array) -> Ragged:
    """Shares the memory of an array without nulls. The offsets need not start at 0."""
    texts = texts.cast(pa.large_string())
    if len(texts) == 0:
        return Ragged(np.zeros(1, np.int64), np.zeros(0, np.uint8))
    _, offsets, content = texts.buffers()
    used = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    return Ragged(used, np.frombuffer(content or b"", np.uint8, int(used[-1])))


def to_arrow(texts: Ragged) -> pa.Array:
    buffers = [None, pa.py_buffer(texts.offsets), pa.py_buffer(texts.values)]
    return pa.Array.from_buffers(pa.large_string(), len(texts), buffers)


def first_occurrences(numbers: np.ndarray, count_before: int) -> np.ndarray:
    """A mask of the rows that brought a new text, given what TextNumbers.add returned."""
    return numbers > np.maximum.accumulate(np.concatenate([[count_before - 1], numbers[:-1]]))


class TextNumbers:
    """Numbers distinct texts in the order in which they first appear."""

    def __init__(self) -> None:
        self._table = _native.TextTable()

    def __len__(self) -> int:
        return self._table.size

    def add(self, texts: pa.Array) -> np.ndarray:
        return self._number(texts, add=True)

    def find(self, texts: pa.Array) -> np.ndarray:
        """ABSENT for a text that was never added."""
        return self._number(texts, add=False)

    def text(self, number: int) -> str:
        return self._table.text(number).decode()

    def release(self) -> pa.Array:
        """All texts in order. The table is empty afterwards."""
        return to_arrow(Ragged(*self._table.release()))

    def _number(self, texts: pa.Array, add: bool) -> np.ndarray:
        lists, numbers = to_ragged(texts), np.empty(len(texts), np.int64)
        self._table.number(lists.offsets, lists.values, add, numbers)
        return numbers
