"""The stages that plan and fetch the rows which a rank neither owns nor has cached."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Generic, Protocol, TypeVar

import numpy as np

from fast_trainer import _native
from fast_trainer.cache._directory import Directory
from fast_trainer.features._owners import Fetched, Planned
from fast_trainer.features._pipeline import Pipeline
from fast_trainer.sampling._queue import Sampled

_ORDERED_TOGETHER = 4


class Supplier(Protocol):
    """Where the rows come from: their owners, or a decoder of files."""

    sum_cost: float
    id_bytes: int
    """What asking for one row costs."""

    def rows_of(self, nodes: np.ndarray) -> np.ndarray: ...

    def fetched(self, batches: Iterator[Planned], num_steps: int, together: int) -> Generator[Fetched, None, None]: ...


Source = TypeVar("Source", bound=Supplier)


class RemoteRows(Generic[Source]):
    def __init__(self, owners: Source, directory: Directory[Sampled]) -> None:
        self.owners, self._directory = owners, directory
        self._unkept: deque[_native.FetchPlan] = deque()

    def filled_cache(self) -> np.ndarray:
        """The rows that the cache starts with, as bytes. All ranks must make the call."""
        return self.owners.rows_of(self._directory.first_held)

    def fetched(
        self, pipeline: Pipeline, samples: Generator[Sampled, None, None], num_steps: int, depth: int
    ) -> Iterator[Fetched]:
        """Requires that the last pipeline has ended."""
        self._directory.restart(np.concatenate([np.zeros(0, np.int64), *(plan.slots() for plan in self._unkept)]))
        self._unkept.clear()
        together = _ORDERED_TOGETHER if depth else 1
        planned = pipeline.stage(self._planned(samples), depth and together)
        return pipeline.stage(self.owners.fetched(planned, num_steps, together), depth)

    def note_kept(self) -> None:
        """The oldest plan's rows have been put into the cache."""
        self._unkept.popleft()

    def traffic_of(self, batch: Fetched) -> dict[str, int]:
        count = len(batch.rows) + len(batch.sums)
        return {
            "local_rows": batch.plan.num_local,
            "cached_rows": batch.plan.num_cached,
            "remote_rows": count,
            "remote_bytes": batch.rows.nbytes + batch.sums.nbytes + count * self.owners.id_bytes,
        }

    def _planned(self, samples: Generator[Sampled, None, None]) -> Generator[Planned, None, None]:
        with closing(samples):
            for sample in samples:
                yield from self._noted(self._directory.add(sample, *sample.reads, self.owners.sum_cost))
        yield from self._noted(self._directory.finish())

    def _noted(self, plans: Iterable[tuple[Sampled, _native.FetchPlan]]) -> Iterator[Planned]:
        for sample, plan in plans:
            self._unkept.append(plan)
            yield Planned(sample, plan)
