"""Gathers a batch's rows where they do not all lie in one table on this host."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from fast_trainer import _native
from fast_trainer.core._errors import InputError
from fast_trainer.data._arrays import native_table
from fast_trainer.data._features import Features
from fast_trainer.features._owners import Fetched
from fast_trainer.features._pipeline import Pipeline, Stopped
from fast_trainer.features._remote import RemoteRows
from fast_trainer.features._resident import Placement, ResidentRows
from fast_trainer.sampling._queue import Prepared

_PATIENCE_SECONDS = 1.0


class Gathered(NamedTuple):
    prepared: Prepared
    x: _native.Buffer
    placement: Placement | None
    """With this, `x` has only the rows from the host."""
    seconds: dict[str, float]
    traffic: dict[str, int]


class FeatureTiers:
    def __init__(
        self,
        features: Features,
        remote: RemoteRows | None,
        resident: ResidentRows | None,
        *,
        widening: str,
        mark_seeds: bool,
        depth: int,
        max_idle_buffers: int,
    ) -> None:
        self._remote, self._resident = remote, resident
        self._parts = [] if remote else [features.part(part) for part in range(len(features.book))]
        self._widening, self._mark_seeds, self._depth = widening, mark_seeds, depth
        self._pool = _native.BufferPool(max_idle_buffers)
        self._pipeline = Pipeline()

    def gathered(self, batches: Generator[Prepared, None, None], num_steps: int) -> Generator[Gathered, None, None]:
        """Ends any earlier pass, since a cache follows one sequence of batches."""
        self._pipeline.close(patience=None)
        pipeline = self._pipeline = Pipeline()
        if self._remote is None:
            results = self._from_host(batches)
        else:
            results = self._with_remote(self._remote, self._remote.fetched(pipeline, batches, num_steps, self._depth))
        try:
            yield from pipeline.stage(results, self._depth)
        except Stopped:
            raise InputError("A newer pass over this loader has begun; use two loaders for two at once.") from None
        finally:
            pipeline.close(_PATIENCE_SECONDS)

    def _from_host(self, batches: Generator[Prepared, None, None]) -> Generator[Gathered, None, None]:
        with closing(batches):
            for prepared in batches:
                yield self._gather(prepared, self._parts, prepared.arrays.nodes())

    def _with_remote(self, remote: RemoteRows, batches: Iterator[Fetched]) -> Generator[Gathered, None, None]:
        round_trip = remote.owners.row_bytes + remote.owners.id_dtype.itemsize

        def complete(batch: Fetched) -> Gathered:
            result = self._gather(batch.prepared, remote.runs(batch), batch.plan.rows())
            remote.keep(batch)
            result.seconds["exchange"] = batch.seconds
            result.traffic.update(
                local_rows=batch.plan.num_local,
                cached_rows=batch.plan.num_cached,
                remote_rows=len(batch.rows),
                remote_bytes=len(batch.rows) * round_trip,
            )
            return result

        yield from map(complete, batches)

    def _gather(self, prepared: Prepared, runs: list[np.ndarray], rows: np.ndarray) -> Gathered:
        started = time.perf_counter()
        placement = None if self._resident is None else self._resident.place(prepared.arrays.nodes())
        x = self._pool.gather(
            native_table(runs, self._widening),
            rows if placement is None else rows[placement.on_host],
            int(prepared.seed_ptr[-1]) if self._mark_seeds else None,
        )
        return Gathered(prepared, x, placement, {"gather": time.perf_counter() - started}, {})
