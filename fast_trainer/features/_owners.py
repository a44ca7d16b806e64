"""The conversation between ranks: each asks the owners for rows, and answers for its own."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from fast_trainer import _native
from fast_trainer.core._book import RangePartitionBook
from fast_trainer.data._arrays import native_table, rows_per_chunk
from fast_trainer.data._features import Features
from fast_trainer.data._graph import index_dtype
from fast_trainer.distributed._exchange import PeerError, pieces
from fast_trainer.distributed._job import Job
from fast_trainer.sampling._queue import Prepared

_LEAVING = -1


class Planned(NamedTuple):
    prepared: Prepared
    plan: _native.FetchPlan


class Fetched(NamedTuple):
    prepared: Prepared
    plan: _native.FetchPlan
    rows: np.ndarray
    """The requested rows, as bytes."""
    seconds: float


class _Orders(NamedTuple):
    """Nodes, grouped by the rank that is asked or that asks."""

    nodes: np.ndarray
    counts: np.ndarray


class Owners:
    def __init__(self, features: Features, book: RangePartitionBook, job: Job, max_idle_buffers: int) -> None:
        self.book, self.row_bytes, self.id_dtype = book, features.row_bytes, index_dtype(book.total)
        self._job, self._channel = job, job.channel()
        self.own_rows = [features.part(part).view(np.uint8) for part in features.book.parts_of(job.rank, job.size)]
        self._table = native_table(self.own_rows)
        self._answers, self._arrivals = _native.BufferPool(1), _native.BufferPool(max_idle_buffers)

    def fill(self, rows: np.ndarray, nodes: np.ndarray) -> None:
        """Fetches a row for each of some distinct remote nodes, a bounded number at a time."""
        step = max(1, rows_per_chunk(self.row_bytes) // self._job.size)
        for start in range(0, max(self._job.gather(len(nodes))), step):
            places = start + np.argsort(nodes[start : start + step])
            wanted = _Orders(nodes[places], np.bincount(self.book.owners(nodes[places]), minlength=self._job.size))
            (asked,) = self._order([wanted])
            rows[places] = self._trade(wanted.counts, asked)

    def fetched(self, batches: Iterator[Planned], num_steps: int, together: int) -> Generator[Fetched, None, None]:
        """Orders the rows of `together` batches at once. Left early, it first keeps its promises to the others."""
        promised: deque[tuple[Planned, _Orders]] = deque()
        while num_steps > 0:
            try:
                group = list(islice(batches, together))
            except BaseException:
                self._leave(min(num_steps, together))
                raise
            started, num_steps = time.perf_counter(), num_steps - len(group)
            wanted = [_Orders(batch.plan.requests(), batch.plan.counts()) for batch in group]
            promised.extend(zip(group, self._order(wanted), strict=True))
            del group, wanted
            try:
                while promised:
                    yield self._fetch(*promised.popleft(), started)
                    started = time.perf_counter()
            except GeneratorExit:
                while promised:
                    self._fetch(*promised.popleft(), started)
                self._leave(min(num_steps, together))
                raise

    def _fetch(self, batch: Planned, asked: _Orders, started: float) -> Fetched:
        return Fetched(*batch, self._trade(batch.plan.counts(), asked), time.perf_counter() - started)

    def _swap_counts(self, counts: np.ndarray) -> np.ndarray:
        theirs = np.empty_like(counts)
        self._channel.exchange(list(counts), list(theirs))
        return theirs

    def _leave(self, num_batches: int) -> None:
        self._swap_counts(np.full((self._job.size, num_batches), _LEAVING))

    def _order(self, wanted: list[_Orders]) -> list[_Orders]:
        """Returns what the others ask of this rank, batch by batch."""
        counts = self._swap_counts(np.stack([orders.counts for orders in wanted], axis=1))
        if (counts == _LEAVING).any():
            rank = int(np.argmax(counts[:, 0] == _LEAVING))
            raise PeerError(f"Rank {rank} left its pass over the loader early; all ranks must take the same batches.")
        by_owner = zip(*(pieces(*orders) for orders in wanted), strict=True)
        incoming = [np.empty(total, self.id_dtype) for total in counts.sum(axis=1)]
        self._channel.exchange([np.concatenate(nodes, dtype=self.id_dtype) for nodes in by_owner], incoming)
        by_batch = zip(*map(pieces, incoming, counts), strict=True)
        return [_Orders(np.concatenate(nodes, dtype=np.int64), counts[:, i]) for i, nodes in enumerate(by_batch)]

    def _trade(self, wanted_counts: np.ndarray, asked: _Orders) -> np.ndarray:
        answers = self._answers.gather(self._table, asked.nodes - self.book.offsets[self._job.rank])
        arrivals = self._arrivals.acquire(int(wanted_counts.sum()) * self.row_bytes).bytes().reshape(-1, self.row_bytes)
        outgoing = pieces(answers.bytes().reshape(-1, self.row_bytes), asked.counts)
        self._channel.exchange(outgoing, pieces(arrivals, wanted_counts))
        return arrivals
