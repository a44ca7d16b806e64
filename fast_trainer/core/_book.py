from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from fast_trainer.core._errors import InputError, shown


@dataclass(frozen=True)
class RangePartitionBook:
    """A partition book divides ids into consecutive ranges, one for each part.

    Part k owns the ids [offsets[k], offsets[k + 1]), which may be none.
    """

    offsets: tuple[int, ...]

    def __post_init__(self) -> None:
        offsets = self.offsets
        are_whole = len(offsets) >= 2 and all(type(offset) is int for offset in offsets)
        if not are_whole or offsets[0] != 0 or any(after < before for before, after in pairwise(offsets)):
            raise InputError(f"The parts' offsets are {shown(offsets)}, but must be whole numbers that ascend from 0.")

    @classmethod
    def from_sizes(cls, sizes: Iterable[int]) -> "RangePartitionBook":
        return cls(tuple(accumulate(map(int, sizes), initial=0)))

    @classmethod
    def even(cls, total: int, num_parts: int) -> "RangePartitionBook":
        """Splits `total` evenly. The first parts each take one more if there is a remainder."""
        return cls.from_sizes(total // num_parts + (part < total % num_parts) for part in range(num_parts))

    @classmethod
    def in_proportion(cls, total: int, shares: Sequence[int]) -> "RangePartitionBook":
        whole = cls.from_sizes(shares)
        return cls(tuple(offset * total // whole.total for offset in whole.offsets))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, part: int) -> slice:
        return slice(self.offsets[part], self.offsets[part + 1])

    @property
    def total(self) -> int:
        return self.offsets[-1]

    @property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self.offsets)]

    @property
    def ranges(self) -> list[range]:
        return [range(start, stop) for start, stop in pairwise(self.offsets)]

    def owners(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, ids, "right") - 1

    def parts_of(self, rank: int, num_ranks: int) -> range:
        """Returns the parts that a rank owns. Each rank owns the same number of consecutive parts."""
        if len(self) % num_ranks:
            fitting = [count for count in range(1, len(self) + 1) if len(self) % count == 0]
            raise InputError(
                f"The dataset has {len(self)} parts, which {num_ranks} ranks cannot share equally; "
                f"use {' or '.join(map(str, fitting))} ranks, or partition it again."
            )
        each = len(self) // num_ranks
        return range(rank * each, (rank + 1) * each)

    def merged(self, num_ranks: int) -> "RangePartitionBook":
        """Returns the book with one range for each rank, which joins that rank's parts."""
        return RangePartitionBook(self.offsets[:: len(self.parts_of(0, num_ranks))])
