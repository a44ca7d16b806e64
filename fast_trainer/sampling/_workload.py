from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fast_trainer import _native
from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._errors import InputError
from fast_trainer.data._contents import Contents
from fast_trainer.sampling._hops import hops_of_step
from fast_trainer.sampling._keys import Purpose, random_key
from fast_trainer.sampling._queue import GlobalBatch, Step
from fast_trainer.sampling._schedule import SeedSchedule


@dataclass(frozen=True, eq=False, kw_only=True)
class Workload:
    """Everything that decides what one rank samples. The loader, the caches and the simulator share it."""

    contents: Contents
    examples: np.ndarray
    """Those of all ranks."""
    fanouts: Sequence[int]
    batch_size: int
    seed: int = 0
    shuffle: bool = True
    drop_last: bool = False
    replace: bool = False
    labor: bool = False
    weighted: bool = False
    replay: bool = False
    evaluation: bool = False
    """Draws the same neighbours in every step and epoch, so a result does not depend on its batch."""
    rank: int = 0
    num_ranks: int = 1

    def __post_init__(self) -> None:
        if self.labor and (self.replace or self.weighted):
            raise InputError("labor draws evenly and without replacement; leave out labor, or replace and weighted.")
        if self.weighted:
            self.contents.graph.check_drawable_by_weight()
        if self.is_partitioned:
            self.contents.book.merged(self.num_ranks)

    def __len__(self) -> int:
        return len(self._schedule)

    @property
    def is_partitioned(self) -> bool:
        return len(self.contents.book) > 1

    @property
    def fetches(self) -> bool:
        return self.is_partitioned and self.num_ranks > 1

    @property
    def owners(self) -> RangePartitionBook:
        """Each rank's nodes. Requires `fetches`."""
        return self.contents.book.merged(self.num_ranks)

    @property
    def local_nodes(self) -> slice:
        return self.owners[self.rank] if self.fetches else slice(0, self.contents.graph.num_nodes)

    @cached_property
    def seed_nodes(self) -> np.ndarray:
        """The nodes that can be seeds on this rank, once for each example that has them."""
        examples = self.examples
        if self.fetches:
            examples = examples[self._ranks_of(np.arange(len(examples))) == self.rank]
        return self.contents.seed_nodes(examples)

    @property
    def batch_share(self) -> float:
        """The chance that an example of this rank is in a given one of its batches."""
        return min(1.0, self.batch_size / max(1, len(self.examples))) / (1 if self.fetches else self.num_ranks)

    def steps(self, epoch: int, first_step: int = 0) -> Iterator[Step]:
        epoch = 0 if self.replay else epoch
        for step, positions in self._schedule.steps(epoch, first_step):
            if self.evaluation:
                key = random_key(self.seed, Purpose.EVALUATION)
            else:
                key = random_key(self.seed, Purpose.TRAINING, epoch, step)
            whole = GlobalBatch(self.examples[positions], self._ranks_of(positions))
            yield Step(
                whole.examples[whole.ranks == self.rank],
                hops_of_step(self.fanouts, self.replace, key, self.labor, self.weighted),
                self._recordings[step] if self.replay else None,
                whole,
            )

    def _ranks_of(self, positions: np.ndarray) -> np.ndarray:
        if self._schedule.parts is None:
            return np.repeat(np.arange(self.num_ranks), RangePartitionBook.even(len(positions), self.num_ranks).sizes)
        return self._schedule.parts[positions] // (len(self.contents.book) // self.num_ranks)

    @cached_property
    def _schedule(self) -> SeedSchedule:
        parts = self.contents.parts_of(self.examples) if self.is_partitioned else None
        return SeedSchedule(self.examples, self.batch_size, self.shuffle, self.drop_last, self.seed, parts)

    @cached_property
    def _recordings(self) -> defaultdict[int, _native.Recording]:
        return defaultdict(_native.Recording)
