"""Gathers a batch's rows with the CUDA kernels: from device memory, pinned host memory and the cache."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fast_trainer import _native
from fast_trainer.data._arrays import rows_per_chunk
from fast_trainer.data._features import Features
from fast_trainer.features._assembly import HostAssembler, HostRows
from fast_trainer.features._owners import Fetched
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._gpu import Gpu, address, mismatch
from fast_trainer.sampling._gpu_sampler import GpuSample


class GpuRows(NamedTuple):
    x: Tensor
    aggregate: Tensor | None
    done: Any
    """An event that follows all the work for this batch."""


class GpuAssembler:
    def __init__(
        self,
        gpu: Gpu,
        features: Features,
        own: slice,
        hottest: np.ndarray,
        cache: np.ndarray | None,
        first_hop: FirstHop | None,
    ) -> None:
        """The `hottest` of the own nodes go to the device, and the others are copied to pinned memory."""
        self._gpu, self._features, self._first_hop, self._num_own = gpu, features, first_hop, own.stop - own.start
        others = np.setdiff1d(np.arange(own.start, own.stop), hottest, assume_unique=True)
        place_of = np.empty(self._num_own, np.int64)
        place_of[hottest - own.start], place_of[others - own.start] = np.arange(len(hottest)), ~np.arange(len(others))
        with gpu.working():
            self._resident = self._filled(gpu.empty(len(hottest) * features.row_bytes, dtype=torch.uint8), hottest)
            self._pinned = self._filled(gpu.pinned(len(others) * features.row_bytes), others)
            self._place_of = gpu.readable(place_of) if len(hottest) else None
            self._cache = None if cache is None else gpu.upload(cache)
        parts = np.unique(features.book.owners(np.arange(own.start, own.stop))).tolist()
        own_rows = [np.zeros((0, features.row_bytes), np.uint8), *map(features.part, parts)]
        self._twin: HostAssembler | None = HostAssembler(own_rows, cache, first_hop, features.widening)

    def __call__(self, sample: GpuSample, fetched: Fetched | None) -> GpuRows:
        with self._gpu.working():
            x, aggregate = self._gather(sample, fetched)
            if sample.reference is None:
                self._twin = None
            elif self._twin is not None:
                _compare(x, aggregate, self._twin(sample.reference, fetched))
            return GpuRows(x, aggregate, self._gpu.work_so_far())

    def _gather(self, sample: GpuSample, fetched: Fetched | None) -> tuple[Tensor, Tensor | None]:
        gpu, width, count = self._gpu, self._features.width, len(sample.n_id)
        rows, requested = sample.hops[-1].indices if sample.fused else sample.n_id, None
        if fetched is not None:
            rows, requested = gpu.upload(fetched.plan.rows()), gpu.upload(fetched.rows)
        tiers = _native.DeviceTiers(
            *map(address, (self._resident, self._pinned, self._cache, requested, self._place_of)),
            self._num_own,
            0 if self._cache is None else len(self._cache),
            width,
            _native.Widening[self._features.widening],
        )
        x, aggregate = gpu.empty(count, width, dtype=torch.float32), None
        gpu.kernels.gather_rows(x.numel(), tiers, address(rows), address(x))
        if self._first_hop is not None:
            aggregate, indptr, mean = torch.empty_like(x), sample.hops[-1].indptr, self._first_hop.kind == "mean"
            arrays = map(address, (indptr, rows[count:], sample.weights))
            gpu.kernels.reduce_rows(x.numel(), tiers, *arrays, mean, address(aggregate))
            if fetched is not None and len(fetched.sums):
                positions, sums = gpu.upload(fetched.plan.summed()), gpu.upload(fetched.sums)
                aggregate.index_add_(0, positions, sums / indptr.diff()[positions, None] if mean else sums)
        if fetched is not None and self._cache is not None and requested is not None and len(fetched.plan.kept()):
            self._cache[gpu.upload(fetched.plan.slots())] = requested[gpu.upload(fetched.plan.kept())]
        return x, aggregate

    def _filled(self, memory: Tensor, nodes: np.ndarray) -> Tensor:
        rows, step = memory.view(len(nodes), self._features.row_bytes), rows_per_chunk(self._features.row_bytes)
        for start in range(0, len(nodes), step):
            rows[start : start + step] = torch.from_numpy(
                self._features.take(nodes[start : start + step]).view(np.uint8)
            )
        return rows


def _compare(x: Tensor, aggregate: Tensor | None, expected: HostRows) -> None:
    if not np.array_equal(x.cpu().numpy().reshape(-1), expected.x.bytes().view(np.float32)):
        raise mismatch("its features")
    if aggregate is not None and expected.aggregate is not None:
        sums = expected.aggregate.bytes().view(np.float32)
        if not np.allclose(aggregate.cpu().numpy().reshape(-1), sums, 1e-4, 1e-5 * np.abs(sums).max(initial=0)):
            raise mismatch("its first hop's sums")
