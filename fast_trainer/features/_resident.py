"""The hottest local rows, kept in device memory so that they never cross the bus again."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fast_trainer.cache._ranking import highest_first
from fast_trainer.data._arrays import rows_per_chunk
from fast_trainer.data._features import Features, as_tensor
from fast_trainer.sampling._access import access_probability
from fast_trainer.sampling._workload import Workload

_NOT_RESIDENT = -1


def hottest_local(workload: Workload, fraction: float) -> np.ndarray:
    """`partition` has put each part's hottest nodes first."""
    book = workload.contents.book
    if not workload.is_partitioned:
        return np.sort(highest_first(np.abs(access_probability(workload)))[: math.ceil(fraction * book.total)])
    parts = book.parts_of(workload.rank, workload.num_ranks)
    return np.concatenate([book.offsets[k] + np.arange(math.ceil(fraction * book.sizes[k])) for k in parts])


class Placement(NamedTuple):
    """Where a batch's rows are, as positions in its `n_id`."""

    on_host: np.ndarray
    on_device: np.ndarray
    slots: np.ndarray


class ResidentRows:
    def __init__(self, features: Features, nodes: np.ndarray, device: torch.device) -> None:
        self._slot_of = np.full(features.book.total, _NOT_RESIDENT, np.int32 if len(nodes) < 2**31 else np.int64)
        self._slot_of[nodes] = np.arange(len(nodes))
        dtype, step = getattr(torch, features.dtype), rows_per_chunk(features.row_bytes)
        self.rows = torch.empty(len(nodes), features.width, dtype=dtype, device=device)
        for start in range(0, len(nodes), step):
            self.rows[start : start + step] = as_tensor(features.take(nodes[start : start + step]), features.dtype)

    def place(self, nodes: np.ndarray) -> Placement:
        slots = self._slot_of.take(nodes)
        on_device = np.flatnonzero(slots != _NOT_RESIDENT)
        return Placement(np.flatnonzero(slots == _NOT_RESIDENT), on_device, slots[on_device])

    def merged(self, copied: Tensor, placement: list[Tensor], num_seeds: int) -> Tensor:
        """All rows in their order. A column beyond the features marks the seeds."""
        on_host, on_device, slots = placement
        x, width = copied.new_empty(len(on_host) + len(on_device), copied.shape[1]), self.rows.shape[1]
        x[on_host] = copied
        x[on_device, :width] = self.rows.index_select(0, slots).to(x.dtype)
        x[:num_seeds, width:], x[num_seeds:, width:] = 1, 0
        return x
