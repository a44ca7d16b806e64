"""The interface of a feature store: a stream of reads goes in, and a stream of rows comes out."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fast_trainer.core._errors import InputError
from fast_trainer.core._generators import mapped
from fast_trainer.core._meter import Meter
from fast_trainer.core._stages import Stages, Stopped
from fast_trainer.core._timeline import record_span
from fast_trainer.sampling._sample import FusedHop, Rows, Sample

_PATIENCE_SECONDS = 1.0


class RemoteRows(NamedTuple):
    """What the remote tier adds to a read. Row numbers then count through [own rows | cache | fetched]."""

    cache: Tensor
    fetched: Tensor
    kept: Tensor
    slots: Tensor
    """After the gather, fetched[kept[i]] goes into cache[slots[i]]."""
    summed: Tensor
    sums: Tensor
    """The owners' partial sums of a fused hop: sums[i] belongs to destination summed[i]."""

    def keep_on_host(self) -> None:
        self.cache.numpy()[self.slots.numpy()] = self.fetched.numpy()[self.kept.numpy()]


class Read(NamedTuple):
    """The rows that one batch wants of one node set."""

    nodes: Tensor
    fused: FusedHop | None
    rows: Tensor
    """The row of each node."""
    source_rows: Tensor
    """The row of each source of the fused hop; negative where its sum is taken elsewhere."""
    num_marked: int | None
    """If set, an extra column is 1 in this many first rows and 0 in the others."""
    key: int
    """The step's random key."""
    meter: Meter
    remote: RemoteRows | None = None

    @classmethod
    def of(cls, sample: Sample, node_set: str, marks_seeds: bool) -> "Read":
        nodes, step, fused = sample.nodes[node_set], sample.step, sample.fused_hop(node_set)
        sources, num_marked = sample.reads(node_set)[len(nodes) :], len(step.seeds.nodes.get(node_set, ()))
        return cls(nodes, fused, nodes, sources, num_marked if marks_seeds else None, step.key, sample.meter)


Reads = dict[str, Read]
"""What one batch wants from one store, by node set."""
ReadStream = Generator[Reads, None, None]
RowStream = Generator[dict[str, Rows], None, None]


class FeatureStore(ABC):
    """Answers each batch's reads in their order, on a thread of its own and up to `prefetch` batches ahead."""

    def __init__(self, prefetch: int) -> None:
        self.prefetch, self._stages = prefetch, Stages()

    def rows(self, reads: ReadStream, num_reads: int) -> RowStream:
        """Ends any earlier pass first, since a cache follows one sequence of batches."""
        self._stages.close(patience=None)
        stages = self._stages = Stages()
        try:
            yield from self._run(stages, reads, num_reads)
        except Stopped:
            raise InputError("A newer pass over this loader has begun; use two loaders for two at once.") from None
        finally:
            stages.close(_PATIENCE_SECONDS)

    def _run(self, stages: Stages, reads: ReadStream, count: int) -> Iterator[dict[str, Rows]]:
        """The part of a pass that runs on the consumer's thread."""
        return stages.add(self._answers(stages, reads, count), self.prefetch)

    @abstractmethod
    def _answers(self, stages: Stages, reads: ReadStream, count: int) -> RowStream:
        """The last stage of a pass. A store may add others before it."""


class LocalStore(FeatureStore):
    """A store of one node set's rows. It answers each read by itself, so that another tier can wrap it."""

    @abstractmethod
    def gather(self, read: Read) -> Rows:
        """Also puts into the cache what `read.remote` says to keep."""

    def timed_gather(self, read: Read) -> Rows:
        started = time.perf_counter()
        rows = self.gather(read)
        read.meter.seconds["gather"] += record_span("gather", started, "gather")
        return rows

    def working(self) -> contextlib.AbstractContextManager[None]:
        """The context in which another thread may touch the tensors of this store's reads."""
        return contextlib.nullcontext()

    def hold(self, values: np.ndarray) -> Tensor:
        """Puts an array where `gather` reads it."""
        return torch.from_numpy(values)

    def _answers(self, stages: Stages, reads: ReadStream, count: int) -> RowStream:
        return mapped(lambda batch: {name: self.timed_gather(read) for name, read in batch.items()}, reads)
