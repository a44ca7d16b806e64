from collections.abc import Sequence

import numpy as np
import torch

from fast_trainer import _native
from fast_trainer.data._arrays import native_table
from fast_trainer.data._features import STORAGE, Features, as_tensor
from fast_trainer.features._device_rows import DeviceRows
from fast_trainer.features._resident import FusedSources, ResidentShare
from fast_trainer.features._store import LocalStore, Read
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._host_sampler import BATCHES_IN_USE
from fast_trainer.sampling._sample import Rows, Sample


class HostStore(LocalStore):
    """Gathers from the feature files of some parts into pooled host memory.

    Without `widen`, 16-bit rows stay as they are, for a device to widen after the copy. The `resident` rows are
    neither gathered nor summed here: the result says how the device adds them.
    """

    def __init__(
        self,
        features: Features,
        parts: Sequence[int],
        first_hop: FirstHop | None = None,
        prefetch: int = 0,
        *,
        widen: bool = True,
        marks_seeds: bool = False,
        resident: DeviceRows | None = None,
    ) -> None:
        super().__init__(prefetch)
        self._own_rows, self._width = [features.part(part) for part in parts], features.width + marks_seeds
        self._resident, self._on_device = resident, None if resident is None else resident.bits
        self._marks_seeds, self._is_mean = marks_seeds, first_hop is not None and first_hop.kind == "mean"
        self._dtype = "float32" if (widen and resident is None) or marks_seeds else features.dtype
        self._widening = features.widening if self._dtype == "float32" else "none"
        self._first_hop = None if first_hop is None else first_hop.native()
        self._x_pool, self._sum_pool = (_native.BufferPool(prefetch + BATCHES_IN_USE) for _ in range(2))
        has_rows = resident is None or not resident.is_complete
        self.table = native_table(self._own_rows, self._widening, self._on_device) if has_rows else None

    def gather(self, read: Read) -> Rows:
        table, remote, sums = self.table, read.remote, None
        if remote is not None:
            runs = [*self._own_rows, remote.cache.numpy(), remote.fetched.numpy()]
            table = native_table(runs, self._widening, self._on_device)
        if table is None:
            return self._rows(read, None, None)
        x = self._x_pool.gather(table, read.rows.numpy(), read.num_marked)
        if self._first_hop is not None and read.fused is not None:
            indptr, weights = read.fused.indptr.numpy(), read.fused.weights
            per_edge = None if weights is None else weights.numpy()
            sums = self._first_hop.reduce(self._sum_pool, table, indptr, read.source_rows.numpy(), per_edge)
            if remote is not None:
                self._first_hop.add_partial_sums(sums, indptr, remote.summed.numpy(), remote.sums.numpy().reshape(-1))
        if remote is not None:
            remote.keep_on_host()
        allocations = [*x.allocations(), *(sums.allocations() if sums else ())]
        return self._rows(read, x.bytes(), sums.bytes() if sums else None)._replace(allocations=allocations)

    def as_rows(self, sample: Sample, node_set: str, x: np.ndarray | None, aggregate: np.ndarray | None) -> Rows:
        return self._rows(Read.of(sample, node_set, self._marks_seeds), x, aggregate)

    def _rows(self, read: Read, x: np.ndarray | None, aggregate: np.ndarray | None) -> Rows:
        sums = None if aggregate is None else torch.from_numpy(aggregate.view(np.float32).reshape(-1, self._width))
        stored = np.zeros(0, np.uint8) if x is None else x
        rows = Rows(as_tensor(stored.view(STORAGE[self._dtype]).reshape(-1, self._width), self._dtype), sums)
        if self._resident is None:
            return rows
        fused = read.fused and FusedSources(read.fused.indptr, read.source_rows, read.fused.weights, self._is_mean)
        return rows._replace(resident=ResidentShare(self._resident, read.rows, fused or None, read.num_marked))
