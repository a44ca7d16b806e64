from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from fast_trainer import _native
from fast_trainer.cache._planner import FetchPlanner
from fast_trainer.core._stages import Stages
from fast_trainer.distributed._transfer import Transfer
from fast_trainer.features._store import FeatureStore, LocalStore, Read, RemoteRows
from fast_trainer.sampling._sample import Rows

_ORDERED_TOGETHER = 4

Array = np.ndarray | Tensor
"""An array on the host, or a tensor that already lies where the local store gathers."""


class Planned(NamedTuple):
    """A read with the plan of where each of its rows comes from."""

    read: Read
    nodes: np.ndarray
    """The read's nodes, on the host."""
    plan: _native.FetchPlan


class Fetched(NamedTuple):
    """A planned read with what was requested for it: rows as bytes, and partial sums."""

    planned: Planned
    rows: Array
    sums: Array
    transfers: Sequence[Transfer] = ()
    """If there are any, `rows` and `sums` are valid only after them."""


class Located(NamedTuple):
    """What was fetched, with a read for the local store whose row numbers count through all tiers."""

    fetched: Fetched
    read: Read


class Supplier(Protocol):
    """Where remote rows come from: their owners, or a decoder of files."""

    sum_cost: float
    """The bytes of a partial sum over those of a row."""
    id_bytes: int
    """What asking for one row costs."""

    def rows_of(self, nodes: np.ndarray) -> Array: ...

    def fetched(self, reads: Iterator[Planned], num_reads: int, together: int) -> Generator[Fetched, None, None]: ...


class RemoteStore(FeatureStore):
    """Wraps a local store, and gives it the rows that it lacks from a cache or from a supplier.

    Planning, fetching and gathering each run on a thread. All ranks must build theirs together.
    """

    def __init__(self, local: LocalStore, supplier: Supplier, planner: FetchPlanner[tuple[Read, np.ndarray]]) -> None:
        super().__init__(local.prefetch)
        self._local, self._supplier, self._planner = local, supplier, planner
        self._together = _ORDERED_TOGETHER if self.prefetch else 1
        self._cache = self._held(supplier.rows_of(planner.first_held))
        self._not_gathered: deque[_native.FetchPlan] = deque()

    def _answers(self, stages: Stages, reads: Generator[Read, None, None], count: int) -> Generator[Rows, None, None]:
        fetched = self._supplier.fetched(self._start_planning(stages, reads), count, self._together)
        return self._gathered(stages.add(fetched, self.prefetch))

    def _start_planning(self, stages: Stages, reads: Generator[Read, None, None]) -> Iterator[Planned]:
        # A pass that was left early planned rows into slots that it never filled.
        self._planner.restart(np.concatenate([np.zeros(0, np.int64), *(plan.slots() for plan in self._not_gathered)]))
        self._not_gathered.clear()
        return stages.add(self._planned(reads), self.prefetch and self._together)

    def _planned(self, reads: Generator[Read, None, None]) -> Generator[Planned, None, None]:
        with closing(reads):
            for read in reads:
                with self._local.working():
                    nodes = (read.nodes if read.fused is None else read.fused.reads).cpu().numpy()
                    indptr = None if read.fused is None else read.fused.indptr.cpu().numpy()
                yield from self._noted(self._planner.add((read, nodes), nodes, indptr, self._supplier.sum_cost))
        yield from self._noted(self._planner.finish())

    def _noted(self, plans: Iterable[tuple[tuple[Read, np.ndarray], _native.FetchPlan]]) -> Iterator[Planned]:
        for (read, nodes), plan in plans:
            self._not_gathered.append(plan)
            yield Planned(read, nodes, plan)

    def _gathered(self, fetched: Iterator[Fetched]) -> Generator[Rows, None, None]:
        yield from map(self._gather, map(self._located, fetched))

    def _held(self, values: Array) -> Tensor:
        return values if isinstance(values, Tensor) else self._local.hold(values)

    def _located(self, fetched: Fetched) -> Located:
        read, _, plan = fetched.planned
        rows, count = self._held(plan.rows()), len(read.nodes)
        arrays = map(self._held, (fetched.rows, plan.kept(), plan.slots(), plan.summed(), fetched.sums))
        remote = RemoteRows(self._cache, *arrays)
        return Located(fetched, read._replace(rows=rows[:count], source_rows=rows[count:], remote=remote))

    def _gather(self, located: Located) -> Rows:
        fetched = located.fetched
        (read, _, plan), num_fetched = fetched.planned, len(fetched.rows) + len(fetched.sums)
        result = self._local.timed_gather(located.read)
        self._not_gathered.popleft()
        num_bytes = fetched.rows.nbytes + fetched.sums.nbytes + num_fetched * self._supplier.id_bytes
        read.meter.traffic.update(
            local_rows=plan.num_local, cached_rows=plan.num_cached, remote_rows=num_fetched, remote_bytes=num_bytes
        )
        return result
