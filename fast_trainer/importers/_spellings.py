"""Finds values that a person would take for one, but that the import keeps apart."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fast_trainer.core._errors import shown
from fast_trainer.data._texts import TextNumbers, first_occurrences


def doubts_of_spelling(values: pa.Array, place: str) -> Iterator[str]:
    """Warns of the first two distinct values that differ only in letter case, Unicode form or a final period."""
    is_ascii = pc.string_is_ascii(values).false_count == 0
    plain = pc.ascii_lower(values) if is_ascii else pc.utf8_lower(pc.utf8_normalize(values, "NFKD"))
    plain = pc.ascii_rtrim(plain, ".")
    if plain.equals(values):
        return
    numbers = TextNumbers().add(plain)
    if (repeats := np.flatnonzero(~first_occurrences(numbers, 0))).size:
        first, second = (values[int(row)].as_py() for row in np.flatnonzero(numbers == numbers[repeats[0]])[:2])
        yield f"{shown(first)} and {shown(second)} in {place} count as different values; respell one if not"
