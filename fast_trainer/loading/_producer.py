"""Feeds steps to the C++ threads and wraps what they prepare as batches."""

from collections import defaultdict, deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from fast_trainer import _native
from fast_trainer.core._batch import Batch
from fast_trainer.data._contents import Ragged
from fast_trainer.data._features import Features
from fast_trainer.data._graph import Graph
from fast_trainer.sampling._block import Block, BlockOrigin
from fast_trainer.sampling._hops import Hop

# Besides those being prepared: the consumer's batch, its last one, and two on their way to a device.
_BATCHES_IN_USE = 4


class Step(NamedTuple):
    examples: np.ndarray
    hops: list[Hop]
    recording: _native.Recording | None = None


class HostBatch(NamedTuple):
    batch: Batch
    allocations: list[_native.Allocation]
    """The reused memory behind the batch, for pinning."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Sources:
    """What batches are made from."""

    graph: Graph
    features: Features | None
    labels: np.ndarray | None = None
    subgraphs: Ragged | None = None
    widen: bool = True
    """Off leaves 16-bit features as they are, for a device to widen after the copy."""
    edge_ids: bool = False

    @property
    def x_dtype(self) -> str:
        stays_narrow = self.features is not None and not self.widen and self.subgraphs is None
        return self.features.dtype if self.features and stays_narrow else "float32"


def _table(rows: np.ndarray, widening: _native.Widening = _native.Widening.none) -> _native.Table:
    return _native.Table((rows[:, None] if rows.ndim == 1 else rows).view(np.uint8), widening)


class BatchProducer:
    def __init__(self, sources: Sources, num_hops: int, num_threads: int, prefetch: int) -> None:
        self.stage_seconds: defaultdict[str, float] = defaultdict(float)
        """Thread time in each stage, for the batches handed out so far."""
        self._sources, self._prefetch = sources, prefetch
        self._num_threads = max(1, min(num_threads, prefetch))
        features = None
        if sources.features is not None:
            stored = sources.features.dtype
            features = _table(sources.features.rows, _native.Widening["none" if stored == sources.x_dtype else stored])
        self._maker = _native.BatchMaker(
            sources.graph.native(),
            features,
            None if sources.labels is None else _table(sources.labels),
            mark_seeds=sources.subgraphs is not None,
            num_hops=num_hops,
            max_idle_buffers=prefetch + _BATCHES_IN_USE,
        )

    def batches(self, steps: Iterable[Step]) -> Generator[HostBatch, None, None]:
        """The threads live from the first batch until the generator ends or is closed."""
        queue = _native.BatchQueue(self._maker, self._num_threads, max(1, self._prefetch))
        remaining = iter(steps)
        submitted: deque[tuple[Step, np.ndarray]] = deque()

        def fill(limit: int) -> None:
            for step in islice(remaining, max(0, limit - len(submitted))):
                submitted.append((step, self._submit(queue, step)))

        try:
            while True:
                fill(max(1, self._prefetch))
                if not submitted:
                    return
                # Handed over through a list, so that this frame does not keep the buffers.
                ready = [self._wrap(queue.take(), *submitted.popleft())]
                fill(self._prefetch)
                yield ready.pop()
        finally:
            queue.close()

    def _submit(self, queue: _native.BatchQueue, step: Step) -> np.ndarray:
        """Returns the step's `seed_ptr`."""
        hops = [hop.native() for hop in step.hops]
        if self._sources.subgraphs is None:
            queue.submit(step.examples, None, step.examples, hops, step.recording)
            return np.arange(len(step.examples) + 1)
        members = self._sources.subgraphs.take(step.examples)
        queue.submit(members.values, members.offsets, step.examples, hops, step.recording)
        return members.offsets

    def _wrap(self, prepared: _native.PreparedBatch, step: Step, seed_ptr: np.ndarray) -> HostBatch:
        sources, nodes = self._sources, prepared.nodes()
        blocks = [
            Block(
                torch.from_numpy(indptr),
                torch.from_numpy(indices),
                BlockOrigin(sources.graph, hop, nodes[:num_sources], sources.edge_ids),
            )
            for hop, (indptr, indices, num_sources) in zip(step.hops, prepared.hops(), strict=True)
        ]
        streams: dict[str, Any] = {"n_id": torch.from_numpy(nodes)}
        if (x := prepared.features()) is not None:
            streams["x"] = torch.from_numpy(x).view(getattr(torch, sources.x_dtype)).view(len(nodes), -1)
        if (y := prepared.labels()) is not None and sources.labels is not None:
            streams["y"] = torch.from_numpy(y.view(sources.labels.dtype).reshape(-1, *sources.labels.shape[1:]))
        self.stage_seconds["sample"] += prepared.sample_seconds
        self.stage_seconds["gather"] += prepared.gather_seconds
        batch = Batch(
            **streams, batch_size=len(step.examples), seed_ptr=torch.from_numpy(seed_ptr), blocks=blocks[::-1]
        )
        return HostBatch(batch, prepared.allocations())
