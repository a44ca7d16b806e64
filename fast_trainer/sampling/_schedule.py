from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fast_trainer import _native
from fast_trainer.core._book import RangePartitionBook
from fast_trainer.sampling._keys import Purpose, random_key


def in_turns(parts: np.ndarray) -> np.ndarray:
    """An order of the positions in which every stretch holds each part in its proportion."""
    by_part, sizes = np.argsort(parts, kind="stable"), np.bincount(parts)
    progress = [(np.arange(size) + 0.5) / size for size in sizes if size]
    return by_part[np.argsort(np.concatenate([[], *progress]), kind="stable")]


@dataclass(frozen=True, eq=False)
class SeedSchedule:
    """Which examples each step of each epoch takes, over all ranks."""

    examples: np.ndarray
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    parts: np.ndarray | None = None
    """Each example's part, where there are several."""

    def __len__(self) -> int:
        full, rest = divmod(len(self.examples), self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def steps(self, epoch: int, first_step: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each step with its positions in `examples`."""
        order = self._shuffled(epoch) if self.shuffle else np.arange(len(self.examples))
        for step in range(first_step, len(self)):
            yield step, order[step * self.batch_size : (step + 1) * self.batch_size]

    def _shuffled(self, epoch: int) -> np.ndarray:
        key = random_key(self.seed, Purpose.ORDER, epoch)
        if self.parts is None:
            order = np.arange(len(self.examples))
            _native.shuffle(order, key)
            return order
        by_part, book, turns = self._by_part
        order = by_part.copy()
        for part in range(len(book)):
            _native.shuffle(order[book[part]], _native.derive(key, part))
        return order[turns]

    @cached_property
    def _by_part(self) -> tuple[np.ndarray, RangePartitionBook, np.ndarray]:
        assert self.parts is not None
        order = np.argsort(self.parts, kind="stable")
        return order, RangePartitionBook.from_sizes(np.bincount(self.parts, minlength=1)), in_turns(self.parts[order])
