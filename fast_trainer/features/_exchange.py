import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from fast_trainer import _native
from fast_trainer.core._errors import InputError
from fast_trainer.core._timeline import record_span
from fast_trainer.data._arrays import native_table, rows_per_chunk
from fast_trainer.data._features import Features
from fast_trainer.data._graph import index_dtype
from fast_trainer.distributed._exchange import left_early, pieces
from fast_trainer.distributed._job import Job
from fast_trainer.features._remote import Array, Fetched, Planned
from fast_trainer.sampling._first_hop import FirstHop

T = TypeVar("T")
_LEAVING = -1


class Orders(NamedTuple):
    """Nodes, grouped by the rank that is asked or that asks."""

    nodes: np.ndarray
    counts: np.ndarray


class FeatureExchange:
    """Asks the owning ranks for rows and partial sums, and answers their requests for this rank's."""

    def __init__(self, features: Features, job: Job, first_hop: FirstHop | None, prefetch: int) -> None:
        book = features.book.merged(job.size)
        self._id_dtype = index_dtype(book.total)
        self.id_bytes = self._id_dtype.itemsize
        self._book, self._row_bytes, self._width = book, features.row_bytes, features.width
        self.sum_cost = (4 * features.width + self.id_bytes) / (features.row_bytes + self.id_bytes)
        self._job, self._channel, self._first_own = job, job.channel(), book.offsets[job.rank]
        self._table = native_table(map(features.part, features.book.parts_of(job.rank, job.size)))
        self._first_hop = None if first_hop is None else first_hop.native()
        self._answers = _native.BufferPool(1)
        self._row_arrivals, self._sum_arrivals = (_native.BufferPool(prefetch + 2) for _ in range(2))

    def rows_of(self, nodes: np.ndarray) -> Array:
        """Fetches distinct remote nodes, a bounded number at a time. All ranks must make the call."""
        rows = _native.BufferPool(0).acquire(len(nodes) * self._row_bytes).bytes().reshape(-1, self._row_bytes)
        for places, counts, asked in self._ordered_in_chunks(nodes):
            rows[places] = self._trade_rows(counts, asked)
        return rows

    def fetched(self, reads: Iterator[Planned], num_reads: int, together: int) -> Generator[Fetched, None, None]:
        return self._agreed(reads, num_reads, together, self._fetch)

    def _ordered_in_chunks(self, nodes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, Orders]]:
        """Yields each chunk's places in `nodes`, how many of them each rank owns, and what the others ask for."""
        step = max(1, rows_per_chunk(self._row_bytes) // self._job.size)
        for start in range(0, max(self._job.gather(len(nodes))), step):
            places = start + np.argsort(nodes[start : start + step])
            wanted = Orders(nodes[places], np.bincount(self._book.owners(nodes[places]), minlength=self._job.size))
            (asked,) = self._order([wanted])
            yield places, wanted.counts, asked

    def _agreed(
        self,
        reads: Iterator[Planned],
        num_reads: int,
        together: int,
        fetch: Callable[[Planned, Orders, Orders, float], T],
    ) -> Generator[T, None, None]:
        """Orders for `together` batches at once, and calls `fetch` with each and the rows and sums asked of this rank.

        If closed early, it finishes the exchanges already agreed, so that other ranks do not hang.
        """
        agreed: deque[tuple[Planned, Orders, Orders]] = deque()
        while num_reads > 0:
            try:
                group = list(islice(reads, together))
            except BaseException:
                self._leave(min(num_reads, together))
                raise
            started, num_reads = time.perf_counter(), num_reads - len(group)
            asked = self._order([orders for batch in group for orders in _orders_of(batch)], group[0].read.key)
            agreed.extend(zip(group, asked[::2], asked[1::2], strict=True))
            del group, asked
            try:
                while agreed:
                    yield fetch(*agreed.popleft(), started)
                    started = time.perf_counter()
            except GeneratorExit:
                while agreed:
                    fetch(*agreed.popleft(), started)
                self._leave(min(num_reads, together))
                raise

    def _fetch(self, batch: Planned, rows_asked: Orders, sums_asked: Orders, started: float) -> Fetched:
        rows, sums = self._trade_rows(batch.plan.counts(), rows_asked), np.zeros((0, self._width), np.float32)
        if self._first_hop is not None and batch.read.fused is not None:
            # All ranks draw with the same key, so a destination's id is all that its owner needs.
            hop = batch.read.fused.draw.native()
            answers = self._first_hop.partial_sums(self._answers, self._table, self._first_own, sums_asked.nodes, hop)
            counts = (sums_asked.counts, batch.plan.sum_counts())
            sums = self._trade(answers, *counts, 4 * self._width, self._sum_arrivals).view(np.float32)
        batch.read.meter.seconds["exchange"] += record_span("exchange", started, "exchange")
        return Fetched(batch, rows, sums)

    def _swap_counts(self, counts: np.ndarray) -> np.ndarray:
        theirs = np.empty_like(counts)
        self._channel.exchange(list(counts), list(theirs))
        return theirs

    def _leave(self, num_batches: int) -> None:
        # With none left, the others may have run to the end, and expect nothing.
        if num_batches:
            self._swap_counts(np.full((self._job.size, 2 * num_batches + 1), _LEAVING))

    def _order(self, wanted: list[Orders], key: int = 0) -> list[Orders]:
        """Returns what the others ask of this rank, in the same order."""
        marks = np.full(self._job.size, key >> 1)
        header = self._swap_counts(np.stack([*(orders.counts for orders in wanted), marks], axis=1))
        counts = header[:, :-1]
        if (counts == _LEAVING).any():
            raise left_early(int(np.argmax(counts[:, 0] == _LEAVING)))
        if (header[:, -1] != marks).any():
            raise InputError("The ranks' loaders are at different epochs; call set_epoch alike on all of them.")
        by_owner = zip(*(pieces(*orders) for orders in wanted), strict=True)
        incoming = [np.empty(total, self._id_dtype) for total in counts.sum(axis=1)]
        self._channel.exchange([np.concatenate(nodes, dtype=self._id_dtype) for nodes in by_owner], incoming)
        by_batch = zip(*map(pieces, incoming, counts), strict=True)
        return [Orders(np.concatenate(nodes, dtype=np.int64), counts[:, i]) for i, nodes in enumerate(by_batch)]

    def _trade_rows(self, wanted_counts: np.ndarray, asked: Orders) -> np.ndarray:
        answers = self._answers.gather(self._table, asked.nodes - self._first_own)
        return self._trade(answers, asked.counts, wanted_counts, self._row_bytes, self._row_arrivals)

    def _trade(
        self, answers: _native.Buffer, sent: np.ndarray, received: np.ndarray, row_bytes: int, pool: _native.BufferPool
    ) -> np.ndarray:
        arrivals = pool.acquire(int(received.sum()) * row_bytes).bytes().reshape(-1, row_bytes)
        self._channel.exchange(pieces(answers.bytes().reshape(-1, row_bytes), sent), pieces(arrivals, received))
        return arrivals


def _orders_of(batch: Planned) -> tuple[Orders, Orders]:
    """A batch's orders for rows and for partial sums."""
    plan = batch.plan
    return Orders(plan.requests(), plan.counts()), Orders(batch.nodes[plan.summed()], plan.sum_counts())
