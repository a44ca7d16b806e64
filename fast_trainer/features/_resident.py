from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fast_trainer.data._arrays import rows_per_chunk
from fast_trainer.data._features import Features, as_tensor
from fast_trainer.features._store import LocalStore, Read
from fast_trainer.sampling._sample import Rows

_NOT_RESIDENT = -1


class _Merge(NamedTuple):
    """Puts a batch's copied rows and its resident rows in their order. A column beyond the features marks the seeds."""

    resident: Tensor
    on_host: Tensor
    on_device: Tensor
    slots: Tensor
    num_marked: int

    def merged(self, copied: Tensor) -> Tensor:
        x, width = copied.new_empty(len(self.on_host) + len(self.slots), copied.shape[1]), self.resident.shape[1]
        x[self.on_host] = copied
        x[self.on_device, :width] = self.resident.index_select(0, self.slots).to(x.dtype)
        x[: self.num_marked, width:], x[self.num_marked :, width:] = 1, 0
        return x


class ResidentStore(LocalStore):
    """Wraps a host store, and keeps the rows of `nodes` on the device so that they never cross the bus again."""

    def __init__(self, host: LocalStore, features: Features, nodes: np.ndarray, device: torch.device) -> None:
        super().__init__(host.prefetch)
        self._host = host
        self._slot_of = np.full(features.book.total, _NOT_RESIDENT, np.int32 if len(nodes) < 2**31 else np.int64)
        self._slot_of[nodes] = np.arange(len(nodes))
        dtype, step = getattr(torch, features.dtype), rows_per_chunk(features.row_bytes)
        self._rows = torch.empty(len(nodes), features.width, dtype=dtype, device=device)
        for start in range(0, len(nodes), step):
            self._rows[start : start + step] = as_tensor(features.take(nodes[start : start + step]), features.dtype)

    def gather(self, read: Read) -> Rows:
        slots = self._slot_of.take(read.nodes.numpy())
        on_host, on_device = np.flatnonzero(slots == _NOT_RESIDENT), np.flatnonzero(slots != _NOT_RESIDENT)
        rows = self._host.gather(read._replace(rows=torch.from_numpy(read.rows.numpy()[on_host])))
        places = torch.from_numpy(on_host), torch.from_numpy(on_device), torch.from_numpy(slots[on_device])
        return rows._replace(resident=_Merge(self._rows, *places, read.num_marked or 0))
