"""A rank's own rows and its cache, and the stages that complete them for each batch."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

import numpy as np

from fast_trainer import _native
from fast_trainer.cache._directory import Directory
from fast_trainer.features._owners import Fetched, Owners, Planned
from fast_trainer.features._pipeline import Pipeline
from fast_trainer.sampling._queue import Prepared

_ORDERED_TOGETHER = 4


class RemoteRows:
    """Building one is a collective call, which fills the cache."""

    def __init__(self, owners: Owners, directory: Directory[Prepared]) -> None:
        self.owners, self._directory = owners, directory
        held = directory.first_held
        self._cache = _native.BufferPool(0).acquire(len(held) * owners.row_bytes).bytes().reshape(-1, owners.row_bytes)
        owners.fill(self._cache, held)
        self._unkept: deque[_native.FetchPlan] = deque()

    def fetched(
        self, pipeline: Pipeline, batches: Generator[Prepared, None, None], num_steps: int, depth: int
    ) -> Iterator[Fetched]:
        """Each result must be given to `keep`, in order. Requires that the last pipeline has ended."""
        self._directory.restart(np.concatenate([np.zeros(0, np.int64), *(plan.slots() for plan in self._unkept)]))
        self._unkept.clear()
        together = _ORDERED_TOGETHER if depth else 1
        planned = pipeline.stage(self._planned(batches), depth and together)
        return pipeline.stage(self.owners.fetched(planned, num_steps, together), depth)

    def runs(self, batch: Fetched) -> list[np.ndarray]:
        """The table that the batch's plan refers to."""
        return [*self.owners.own_rows, self._cache, batch.rows]

    def keep(self, batch: Fetched) -> None:
        self._cache[batch.plan.slots()] = batch.rows[batch.plan.kept()]
        self._unkept.popleft()

    def _planned(self, batches: Generator[Prepared, None, None]) -> Generator[Planned, None, None]:
        with closing(batches):
            for prepared in batches:
                yield from self._noted(self._directory.add(prepared, prepared.arrays.nodes()))
        yield from self._noted(self._directory.finish())

    def _noted(self, plans: Iterable[tuple[Prepared, _native.FetchPlan]]) -> Iterator[Planned]:
        for prepared, plan in plans:
            self._unkept.append(plan)
            yield Planned(prepared, plan)
