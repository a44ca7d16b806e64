from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fast_trainer.data._arrays import read_only
from fast_trainer.data._graph import Graph
from fast_trainer.sampling._workload import Workload


@dataclass(eq=False, kw_only=True)
class CacheContext:
    """What a cache strategy is told about one rank. See docs/partitioning.md."""

    num_nodes: int
    indptr: np.ndarray
    indices: np.ndarray
    seeds: np.ndarray
    local_nodes: slice
    fanouts: Sequence[int]
    batch_share: float
    seed: int


@dataclass(eq=False, kw_only=True)
class GraphContext(CacheContext):
    """The context for a graph, with the workload that the built-in strategies read."""

    _workload: Workload

    @classmethod
    def of(cls, workload: Workload) -> "GraphContext":
        graph = workload.data.graph
        return cls(
            num_nodes=graph.num_nodes,
            indptr=read_only(graph.indptr),
            indices=read_only(graph.indices),
            seeds=read_only(workload.seed_nodes),
            local_nodes=workload.local_nodes,
            fanouts=workload.fanouts,
            batch_share=workload.batch_share,
            seed=workload.seed,
            _workload=workload,
        )

    @property
    def _graph(self) -> Graph:
        return self._workload.data.graph
