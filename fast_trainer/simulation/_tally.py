from dataclasses import dataclass
from typing import Any

import numpy as np

from fast_trainer import _native


@dataclass(frozen=True)
class Costs:
    """The bytes of each thing that crosses the link, and the link's speed."""

    row_bytes: int
    sum_bytes: int
    id_bytes: int
    bytes_per_second: float

    @property
    def sum_cost(self) -> float:
        return (self.sum_bytes + self.id_bytes) / (self.row_bytes + self.id_bytes)


class Tally:
    """The traffic of one cache at one size, over all ranks and epochs."""

    def __init__(self, own_rows: list[int]) -> None:
        self.own_rows = np.array(own_rows)
        self.filled = np.zeros(len(own_rows), np.int64)
        self.fetched, self.served = np.zeros((2, 2, len(own_rows)), np.int64)
        """Rows, then partial sums, for each rank."""
        self.local_rows = self.cached_rows = 0

    def add(self, rank: int, plan: _native.FetchPlan) -> None:
        counts = np.stack([plan.counts(), plan.sum_counts()])
        self.local_rows += plan.num_local
        self.cached_rows += plan.num_cached
        self.fetched[:, rank] += counts.sum(axis=1)
        self.served += counts

    def report(self, costs: Costs) -> dict[str, Any]:
        round_trip = costs.row_bytes + costs.id_bytes
        sizes = np.array([costs.row_bytes, costs.sum_bytes])
        received = sizes @ self.fetched + self.served.sum(axis=0) * costs.id_bytes
        sent = sizes @ self.served + self.fetched.sum(axis=0) * costs.id_bytes
        load = np.maximum(received, sent)
        return {
            "local_rows": self.local_rows,
            "cached_rows": self.cached_rows,
            "remote_rows": int(self.fetched.sum()),
            "partial_sums": int(self.fetched[1].sum()),
            "remote_bytes": int(received.sum()),
            "fill_rows": int(self.filled.sum()),
            "fill_bytes": int(self.filled.sum()) * round_trip,
            "memory_bytes": int((self.own_rows + self.filled).max()) * costs.row_bytes,
            "busiest_rank": int(load.argmax()),
            "busiest_rank_bytes": int(load.max()),
            "transfer_seconds": int(load.max()) / costs.bytes_per_second,
        }
