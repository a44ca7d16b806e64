import contextlib
from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor

from fast_trainer import _native
from fast_trainer.core._batch import map_tensors
from fast_trainer.core._generators import mapped
from fast_trainer.core._kernels import launch
from fast_trainer.data._arrays import rows_per_chunk
from fast_trainer.data._features import Features
from fast_trainer.features._host import HostStore
from fast_trainer.features._store import LocalStore, Read
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._gpu import Gpu, KernelMismatch, readable_on
from fast_trainer.sampling._sample import Rows


class GpuStore(LocalStore):
    """Gathers with the CUDA kernels. The `hottest` of the `own` nodes lie on the device, the others in pinned memory.

    Its first rows are compared with those of `twin`, which holds the same nodes on the host.
    """

    def __init__(
        self, twin: HostStore, gpu: Gpu, features: Features, own: slice, hottest: np.ndarray, first_hop: FirstHop | None
    ) -> None:
        super().__init__(twin.prefetch)
        self._gpu, self._features, self._first_hop, self._num_own = gpu, features, first_hop, own.stop - own.start
        self._twin: HostStore | None = twin
        others = np.setdiff1d(np.arange(own.start, own.stop), hottest, assume_unique=True)
        place_of = np.empty(self._num_own, np.int64)
        place_of[hottest - own.start], place_of[others - own.start] = np.arange(len(hottest)), ~np.arange(len(others))
        with gpu.working():
            self._resident = self._filled(gpu.empty(len(hottest) * features.row_bytes, dtype=torch.uint8), hottest)
            self._pinned = self._filled(gpu.pinned(len(others) * features.row_bytes), others)
            self._place_of = readable_on(gpu.device, place_of) if len(hottest) else None

    def rows(self, reads: Generator[Read, None, None], num_reads: int) -> Generator[Rows, None, None]:
        """It only queues work for the GPU, so a thread would gain nothing."""
        return mapped(self.timed_gather, reads)

    def working(self) -> contextlib.AbstractContextManager[None]:
        return self._gpu.working()

    def hold(self, values: np.ndarray) -> Tensor:
        with self.working():
            return self._gpu.upload(values)

    def gather(self, read: Read) -> Rows:
        with self.working():
            twin = self._twin
            expected = None if twin is None else twin.gather(map_tensors(read, lambda t: t.to("cpu", copy=True)))
            rows = self._gather(read)
            if expected is not None:
                _compare(rows, expected)
                self._twin = None if len(rows.x) else self._twin
            return rows._replace(ready=self._gpu.work_so_far())

    def _gather(self, read: Read) -> Rows:
        gpu, width, remote = self._gpu, self._features.width, read.remote
        cache, fetched = (None, None) if remote is None else (remote.cache, remote.fetched)
        tiers = (
            (self._resident, self._pinned, cache, fetched, self._place_of),
            self._num_own,
            0 if cache is None else len(cache),
            width,
            _native.Widening[self._features.widening],
        )
        x, sums = gpu.empty(len(read.rows), width, dtype=torch.float32), None
        launch("GatherRows", gpu.device, x.numel(), tiers, read.rows, x)
        if self._first_hop is not None and read.fused is not None:
            sums, indptr, mean = torch.empty_like(x), read.fused.indptr, self._first_hop.kind == "mean"
            launch("ReduceRows", gpu.device, x.numel(), tiers, indptr, read.source_rows, read.fused.weights, mean, sums)
            if remote is not None and len(remote.sums):
                counts = indptr.diff()[remote.summed, None] if mean else 1
                sums.index_add_(0, remote.summed, remote.sums / counts)
        if remote is not None and len(remote.kept):
            remote.cache[remote.slots] = remote.fetched[remote.kept]
        return Rows(x, sums)

    def _filled(self, memory: Tensor, nodes: np.ndarray) -> Tensor:
        rows, step = memory.view(len(nodes), self._features.row_bytes), rows_per_chunk(self._features.row_bytes)
        for start in range(0, len(nodes), step):
            chunk = self._features.take(nodes[start : start + step])
            rows[start : start + step] = torch.from_numpy(chunk.view(np.uint8))
        return rows


def _compare(found: Rows, expected: Rows) -> None:
    if not torch.equal(found.x.cpu(), expected.x.float()):
        raise KernelMismatch("its features")
    if found.aggregate is not None and expected.aggregate is not None:
        sums = expected.aggregate.numpy()
        if not np.allclose(found.aggregate.cpu().numpy(), sums, 1e-4, 1e-5 * np.abs(sums).max(initial=0)):
            raise KernelMismatch("its first hop's sums")
