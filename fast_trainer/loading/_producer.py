"""Wraps what the C++ threads prepare as batches."""

from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch

from fast_trainer import _native
from fast_trainer.core._batch import Batch
from fast_trainer.data._arrays import native_table
from fast_trainer.data._contents import Ragged
from fast_trainer.data._features import Features
from fast_trainer.data._graph import Graph
from fast_trainer.sampling._block import Block, BlockOrigin
from fast_trainer.sampling._queue import Step, StepQueue

# Besides those being prepared: the consumer's batch, its last one, and two on their way to a device.
_BATCHES_IN_USE = 4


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


class BatchProducer:
    def __init__(self, sources: Sources, num_hops: int, num_threads: int, prefetch: int) -> None:
        self.stage_seconds: defaultdict[str, float] = defaultdict(float)
        """Thread time in each stage, for the batches handed out so far."""
        self._sources = sources
        features = None
        if (stored := sources.features) is not None:
            widening = "none" if stored.dtype == sources.x_dtype else stored.dtype
            features = native_table(map(stored.part, range(len(stored.book))), widening)
        maker = _native.BatchMaker(
            sources.graph.native(),
            features,
            None if sources.labels is None else native_table([sources.labels]),
            mark_seeds=sources.subgraphs is not None,
            num_hops=num_hops,
            max_idle_buffers=prefetch + _BATCHES_IN_USE,
        )
        self._queue = StepQueue(maker, sources.subgraphs, num_threads, prefetch)

    def batches(self, steps: Iterable[Step]) -> Generator[HostBatch, None, None]:
        with closing(self._queue.prepared(steps)) as prepared:
            yield from starmap(self._wrap, prepared)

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
