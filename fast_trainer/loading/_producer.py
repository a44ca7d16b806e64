"""Wraps what the C++ threads prepare as batches."""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from fast_trainer import _native
from fast_trainer.core._batch import Batch
from fast_trainer.core._options import whole
from fast_trainer.data._arrays import native_table
from fast_trainer.data._contents import Ragged
from fast_trainer.data._features import STORAGE, Features, as_tensor
from fast_trainer.data._graph import Graph
from fast_trainer.features._assembly import HostAssembler, HostRows
from fast_trainer.features._owners import Owners
from fast_trainer.features._remote import RemoteRows
from fast_trainer.features._resident import ResidentRows
from fast_trainer.features._tiers import FeatureTiers, Gathered
from fast_trainer.sampling._block import Block, BlockOrigin
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._queue import Prepared, Step, StepQueue

# Besides those being prepared: the consumer's batch, its last one, and two on their way to a device.
BATCHES_IN_USE = 4


def prefetch_depth(given: int | None, num_threads: int) -> int:
    return num_threads + 1 if given is None else whole(0)("prefetch", given)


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
    remote: RemoteRows[Owners] | None = None
    first_hop: FirstHop | None = None

    @property
    def x_dtype(self) -> str:
        stays_narrow = self.features is not None and not self.widen and self.subgraphs is None
        return self.features.dtype if self.features and stays_narrow else "float32"


@dataclass
class Meter:
    """What went into the batches handed out so far."""

    stage_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    traffic: Counter[str] = field(default_factory=Counter)

    def add(self, seconds: Mapping[str, float]) -> None:
        for stage, spent in seconds.items():
            self.stage_seconds[stage] += spent

    def take_seconds(self) -> dict[str, float]:
        seconds = dict(self.stage_seconds)
        self.stage_seconds.clear()
        return seconds

    def take_traffic(self) -> dict[str, int]:
        traffic = dict(self.traffic)
        self.traffic.clear()
        return traffic


def make_batch(
    sources: Sources,
    step: Step,
    nodes: np.ndarray,
    hops: Sequence[tuple[torch.Tensor, torch.Tensor, int]],
    aggregate: torch.Tensor | None,
    streams: Mapping[str, Any],
) -> Batch:
    blocks: list[Block] = []
    for hop, (indptr, indices, num_sources) in zip(step.hops, hops, strict=True):
        is_fused = aggregate is not None and len(blocks) == len(hops) - 1
        origin = BlockOrigin(sources.graph, hop, nodes[:num_sources], sources.edge_ids, is_fused)
        blocks.append(Block(indptr, aggregate if aggregate is not None and is_fused else indices, origin))
    sizes = {"batch_size": len(step.examples), "global_batch_size": len((step.whole or step).examples)}
    return Batch(**streams, **sizes, blocks=blocks[::-1])


class BatchProducer:
    def __init__(
        self, sources: Sources, num_hops: int, num_threads: int, prefetch: int, resident: ResidentRows | None = None
    ) -> None:
        self.meter = Meter()
        self._sources, self._resident = sources, resident
        mark_seeds, max_idle = sources.subgraphs is not None, prefetch + BATCHES_IN_USE
        table, remote, first_hop, self._tiers = None, sources.remote, sources.first_hop, None
        if (stored := sources.features) is not None:
            widening = "none" if stored.dtype == sources.x_dtype else stored.dtype
            own_rows = remote.owners.own_rows if remote else [stored.part(part) for part in range(len(stored.book))]
            if remote is None and resident is None:
                table = native_table(own_rows, widening)
            else:
                options: dict[str, Any] = {"resident": resident, "mark_seeds": mark_seeds, "max_idle_buffers": max_idle}
                cache = None if remote is None else remote.filled_cache()
                self._tiers = FeatureTiers(
                    remote, HostAssembler(own_rows, cache, first_hop, widening, **options), prefetch
                )
        fused = None if first_hop is None else first_hop.native()
        maker = _native.BatchMaker(sources.graph.native(), table, mark_seeds, num_hops, max_idle, fused)
        self._queue = StepQueue(maker, sources.subgraphs, num_threads, prefetch, fused is not None)

    def batches(self, steps: Iterable[Step], num_steps: int) -> Generator[HostBatch, None, None]:
        if self._tiers is None:
            with closing(self._queue.prepared(steps)) as prepared:
                yield from map(self._wrap_prepared, prepared)
        else:
            with closing(self._tiers.gathered(self._queue.prepared(steps), num_steps)) as gathered:
                yield from map(self._wrap_gathered, gathered)

    def _wrap_prepared(self, prepared: Prepared) -> HostBatch:
        batch = self._wrap(prepared, prepared.arrays.features(), prepared.arrays.aggregate(), {})
        return HostBatch(batch, prepared.arrays.allocations())

    def _wrap_gathered(self, gathered: Gathered) -> HostBatch:
        self.meter.add(gathered.seconds)
        self.meter.traffic.update(gathered.traffic)
        prepared: Prepared = gathered.sample
        rows: HostRows = gathered.rows
        streams: dict[str, Any] = {}
        if rows.placement is not None:
            streams["_placement"] = [torch.from_numpy(positions) for positions in rows.placement]
            streams["_num_seeds"] = int(prepared.seed_ptr[-1])
        batch = self._wrap(
            prepared, rows.x.bytes(), None if rows.aggregate is None else rows.aggregate.bytes(), streams
        )
        owners = (prepared.arrays, rows.x, rows.aggregate)
        return HostBatch(batch, [pages for owner in owners if owner for pages in owner.allocations()], self._resident)

    def _wrap(
        self, prepared: Prepared, x: np.ndarray | None, aggregate: np.ndarray | None, more: dict[str, Any]
    ) -> Batch:
        sources, arrays, nodes = self._sources, prepared.arrays, prepared.nodes
        self.meter.add({"sample": arrays.sample_seconds, "gather": arrays.gather_seconds})
        if sources.remote is None:
            self.meter.traffic["local_rows"] += len(prepared.reads[0])
        streams, sums = {"n_id": torch.from_numpy(nodes)}, None
        if x is not None:
            streams["x"] = self._as_x(x)
        if aggregate is not None:
            sums = torch.from_numpy(aggregate.view(np.float32).reshape(len(nodes), streams["x"].shape[1]))
        if sources.labels is not None:
            streams["y"] = torch.from_numpy(sources.labels.take(prepared.step.examples, axis=0))
        streams["seed_ptr"] = torch.from_numpy(prepared.seed_ptr)
        hops = [
            (torch.from_numpy(indptr), torch.from_numpy(indices), count) for indptr, indices, count in arrays.hops()
        ]
        return make_batch(sources, prepared.step, nodes, hops, sums, streams | more)

    def _as_x(self, rows: np.ndarray) -> torch.Tensor:
        sources = self._sources
        assert sources.features is not None
        width = sources.features.width + (sources.subgraphs is not None)
        return as_tensor(rows.view(STORAGE[sources.x_dtype]).reshape(-1, width), sources.x_dtype)
