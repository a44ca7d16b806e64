from collections.abc import Sequence

import numpy as np

from fast_trainer.data._arrays import read_only
from fast_trainer.sampling._workload import Workload


class CacheContext:
    """What a cache strategy is told about one rank. See docs/partitioning.md."""

    def __init__(self, _workload: Workload, /) -> None:
        self._workload, self._graph = _workload, _workload.contents.graph
        self.num_nodes: int = self._graph.num_nodes
        self.indptr: np.ndarray = read_only(self._graph.indptr)
        self.indices: np.ndarray = read_only(self._graph.indices)
        self.seeds: np.ndarray = read_only(_workload.seed_nodes)
        self.local_nodes: slice = _workload.local_nodes
        self.fanouts: Sequence[int] = _workload.fanouts
        self.batch_share: float = _workload.batch_share
        self.seed: int = _workload.seed
