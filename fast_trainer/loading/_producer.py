"""Wraps what the C++ threads prepare as batches."""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fast_trainer import _native
from fast_trainer.core._batch import Batch
from fast_trainer.data._arrays import native_table
from fast_trainer.data._contents import Ragged
from fast_trainer.data._features import STORAGE, Features, as_tensor
from fast_trainer.data._graph import Graph
from fast_trainer.features._remote import RemoteRows
from fast_trainer.features._resident import ResidentRows
from fast_trainer.features._tiers import FeatureTiers, Gathered
from fast_trainer.sampling._block import Block, BlockOrigin
from fast_trainer.sampling._queue import Prepared, Step, StepQueue

# Besides those being prepared: the consumer's batch, its last one, and two on their way to a device.
_BATCHES_IN_USE = 4


class HostBatch(NamedTuple):
    batch: Batch
    allocations: list[_native.Allocation]
    """The reused memory behind the batch, for pinning."""
    resident: ResidentRows | None = None
    """With this, `x` lacks the rows that are on the device, and the stream `_placement` says where all go."""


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
    remote: RemoteRows | None = None
    resident: ResidentRows | None = None

    @property
    def x_dtype(self) -> str:
        stays_narrow = self.features is not None and not self.widen and self.subgraphs is None
        return self.features.dtype if self.features and stays_narrow else "float32"


class BatchProducer:
    def __init__(self, sources: Sources, num_hops: int, num_threads: int, prefetch: int) -> None:
        self.stage_seconds: defaultdict[str, float] = defaultdict(float)
        """Thread time in each stage, for the batches handed out so far."""
        self.traffic: Counter[str] = Counter()
        self._sources = sources
        mark_seeds, max_idle = sources.subgraphs is not None, prefetch + _BATCHES_IN_USE
        table = self._tiers = None
        if (stored := sources.features) is not None:
            widening = "none" if stored.dtype == sources.x_dtype else stored.dtype
            if sources.remote or sources.resident:
                self._tiers = FeatureTiers(
                    stored,
                    sources.remote,
                    sources.resident,
                    widening=widening,
                    mark_seeds=mark_seeds,
                    depth=prefetch,
                    max_idle_buffers=max_idle,
                )
            else:
                table = native_table(map(stored.part, range(len(stored.book))), widening)
        labels = None if sources.labels is None else native_table([sources.labels])
        maker = _native.BatchMaker(sources.graph.native(), table, labels, mark_seeds, num_hops, max_idle)
        self._queue = StepQueue(maker, sources.subgraphs, num_threads, prefetch)

    def batches(self, steps: Iterable[Step], num_steps: int) -> Generator[HostBatch, None, None]:
        if self._tiers is None:
            with closing(self._queue.prepared(steps)) as prepared:
                yield from map(self._wrap, prepared)
        else:
            with closing(self._tiers.gathered(self._queue.prepared(steps), num_steps)) as gathered:
                yield from map(self._wrap_gathered, gathered)

    def _wrap_gathered(self, gathered: Gathered) -> HostBatch:
        for stage, seconds in gathered.seconds.items():
            self.stage_seconds[stage] += seconds
        self.traffic.update(gathered.traffic)
        batch, allocations, _ = self._wrap(gathered.prepared)
        streams = {**batch, "x": self._as_x(gathered.x.bytes())}
        if gathered.placement is not None:
            streams["_placement"] = [torch.from_numpy(positions) for positions in gathered.placement]
            streams["_num_seeds"] = int(gathered.prepared.seed_ptr[-1])
        return HostBatch(Batch(**streams), allocations + gathered.x.allocations(), self._sources.resident)

    def _wrap(self, prepared: Prepared) -> HostBatch:
        sources, (arrays, step, seed_ptr) = self._sources, prepared
        nodes = arrays.nodes()
        blocks = [
            Block(
                torch.from_numpy(indptr),
                torch.from_numpy(indices),
                BlockOrigin(sources.graph, hop, nodes[:num_sources], sources.edge_ids),
            )
            for hop, (indptr, indices, num_sources) in zip(step.hops, arrays.hops(), strict=True)
        ]
        streams: dict[str, Any] = {"n_id": torch.from_numpy(nodes)}
        if (x := arrays.features()) is not None:
            streams["x"] = self._as_x(x)
        if (y := arrays.labels()) is not None and sources.labels is not None:
            streams["y"] = torch.from_numpy(y.view(sources.labels.dtype).reshape(-1, *sources.labels.shape[1:]))
        self.stage_seconds["sample"] += arrays.sample_seconds
        self.stage_seconds["gather"] += arrays.gather_seconds
        if sources.remote is None:
            self.traffic["local_rows"] += len(nodes)
        batch = Batch(
            **streams,
            batch_size=len(step.examples),
            global_batch_size=len((step.whole or step).examples),
            seed_ptr=torch.from_numpy(seed_ptr),
            blocks=blocks[::-1],
        )
        return HostBatch(batch, arrays.allocations())

    def _as_x(self, rows: np.ndarray) -> torch.Tensor:
        sources = self._sources
        assert sources.features is not None
        width = sources.features.width + (sources.subgraphs is not None)
        return as_tensor(rows.view(STORAGE[sources.x_dtype]).reshape(-1, width), sources.x_dtype)
