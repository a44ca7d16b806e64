"""Gathers a batch's rows on the host, from its own parts, its cache and what it has fetched."""

from typing import Any, NamedTuple

import numpy as np

from fast_trainer import _native
from fast_trainer.data._arrays import native_table
from fast_trainer.features._owners import Fetched
from fast_trainer.features._resident import Placement, ResidentRows
from fast_trainer.sampling._first_hop import FirstHop


class HostRows(NamedTuple):
    x: _native.Buffer
    aggregate: _native.Buffer | None
    placement: Placement | None
    """With this, `x` has only the rows that are not on the device."""


class HostAssembler:
    def __init__(
        self,
        own_rows: list[np.ndarray],
        cache: np.ndarray | None,
        first_hop: FirstHop | None,
        widening: str,
        *,
        resident: ResidentRows | None = None,
        mark_seeds: bool = False,
        max_idle_buffers: int = 0,
    ) -> None:
        self._own_rows, self._cache, self._resident = own_rows, cache, resident
        self._first_hop = None if first_hop is None else first_hop.native()
        self._widening, self._mark_seeds = widening, mark_seeds
        self._x_pool, self._aggregate_pool = _native.BufferPool(max_idle_buffers), _native.BufferPool(max_idle_buffers)

    def __call__(self, prepared: Any, fetched: Fetched | None) -> HostRows:
        (rows, indptr), runs = prepared.reads, self._own_rows
        if fetched is not None and self._cache is not None:
            rows, runs = fetched.plan.rows(), [*runs, self._cache, fetched.rows]
        table, nodes, aggregate = native_table(runs, self._widening), prepared.nodes, None
        placement = None if self._resident is None else self._resident.place(nodes)
        x = self._x_pool.gather(
            table,
            rows[: len(nodes)] if placement is None else rows[placement.on_host],
            int(prepared.seed_ptr[-1]) if self._mark_seeds else None,
        )
        if self._first_hop is not None and indptr is not None:
            weights = prepared.arrays.weights()
            weights = None if weights is None else weights.view(np.float32)
            aggregate = self._first_hop.reduce(self._aggregate_pool, table, indptr, rows[len(nodes) :], weights)
            if fetched is not None:
                self._first_hop.add_partial_sums(aggregate, indptr, fetched.plan.summed(), fetched.sums.reshape(-1))
        if fetched is not None and self._cache is not None:
            self._cache[fetched.plan.slots()] = fetched.rows[fetched.plan.kept()]
        return HostRows(x, aggregate, placement)
