from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fast_trainer import _native
from fast_trainer.sampling._keys import Purpose, random_key


@dataclass(frozen=True, eq=False)
class SeedSchedule:
    """Which examples each step of each epoch takes."""

    examples: np.ndarray
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int

    def __len__(self) -> int:
        full, rest = divmod(len(self.examples), self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def steps(self, epoch: int, first_step: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        order = self.examples
        if self.shuffle:
            order = order.copy()
            _native.shuffle(order, random_key(self.seed, Purpose.ORDER, epoch))
        for step in range(first_step, len(self)):
            yield step, order[step * self.batch_size : (step + 1) * self.batch_size]
