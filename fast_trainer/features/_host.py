from collections.abc import Sequence

import numpy as np
import torch

from fast_trainer import _native
from fast_trainer.data._arrays import native_table
from fast_trainer.data._features import STORAGE, Features, as_tensor
from fast_trainer.features._store import LocalStore, Read
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._host_sampler import BATCHES_IN_USE
from fast_trainer.sampling._sample import Rows


class HostStore(LocalStore):
    """Gathers from the feature files of some parts into pooled host memory.

    Without `widen`, 16-bit rows stay as they are, for a device to widen after the copy.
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
    ) -> None:
        super().__init__(prefetch)
        self._own_rows, self._width = [features.part(part) for part in parts], features.width + marks_seeds
        self._dtype = "float32" if widen or marks_seeds else features.dtype
        self._widening = features.widening if self._dtype == "float32" else "none"
        self._first_hop = None if first_hop is None else first_hop.native()
        self._x_pool, self._sum_pool = (_native.BufferPool(prefetch + BATCHES_IN_USE) for _ in range(2))
        self.table = native_table(self._own_rows, self._widening)

    def gather(self, read: Read) -> Rows:
        table, remote, sums = self.table, read.remote, None
        if remote is not None:
            table = native_table([*self._own_rows, remote.cache.numpy(), remote.fetched.numpy()], self._widening)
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
        return self.as_rows(x.bytes(), sums.bytes() if sums else None)._replace(allocations=allocations)

    def as_rows(self, x: np.ndarray, aggregate: np.ndarray | None) -> Rows:
        sums = None if aggregate is None else torch.from_numpy(aggregate.view(np.float32).reshape(-1, self._width))
        return Rows(as_tensor(x.view(STORAGE[self._dtype]).reshape(-1, self._width), self._dtype), sums)
