"""Runs the stages that give a batch its rows, where they do not all lie in one table on this host."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from fast_trainer.core._errors import InputError
from fast_trainer.core._timeline import record_span
from fast_trainer.features._owners import Fetched
from fast_trainer.features._pipeline import Pipeline, Stopped
from fast_trainer.features._remote import RemoteRows
from fast_trainer.sampling._queue import Sampled

_PATIENCE_SECONDS = 1.0


class Gathered(NamedTuple):
    sample: Any
    rows: Any
    """What `assemble` gave."""
    seconds: dict[str, float]
    traffic: dict[str, int]


class FeatureTiers:
    def __init__(self, remote: RemoteRows | None, assemble: Callable[[Any, Fetched | None], Any], depth: int) -> None:
        """`assemble` also puts into the cache what the plan keeps."""
        self._remote, self._assemble, self._depth = remote, assemble, depth
        self._pipeline = Pipeline()

    def gathered(self, samples: Generator[Sampled, None, None], num_steps: int) -> Generator[Gathered, None, None]:
        """Ends any earlier pass, since a cache follows one sequence of batches."""
        self._pipeline.close(patience=None)
        pipeline = self._pipeline = Pipeline()
        if self._remote is None:
            results = self._from_host(samples)
        else:
            results = self._with_remote(self._remote, self._remote.fetched(pipeline, samples, num_steps, self._depth))
        try:
            yield from pipeline.stage(results, self._depth)
        except Stopped:
            raise InputError("A newer pass over this loader has begun; use two loaders for two at once.") from None
        finally:
            pipeline.close(_PATIENCE_SECONDS)

    def _from_host(self, samples: Generator[Sampled, None, None]) -> Generator[Gathered, None, None]:
        with closing(samples):
            yield from map(self._gather, samples)

    def _with_remote(self, remote: RemoteRows, batches: Iterator[Fetched]) -> Generator[Gathered, None, None]:
        def complete(batch: Fetched) -> Gathered:
            result = self._gather(batch.sample, batch)
            remote.note_kept()
            result.seconds["exchange"] = batch.seconds
            return result._replace(traffic=remote.traffic_of(batch))

        yield from map(complete, batches)

    def _gather(self, sample: Sampled, fetched: Fetched | None = None) -> Gathered:
        started = time.perf_counter()
        rows = self._assemble(sample, fetched)
        return Gathered(sample, rows, {"gather": record_span("gather", started, "gather")}, {})
