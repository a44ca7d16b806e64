from functools import cached_property
from pathlib import Path

import numpy as np

from fast_trainer.data._arrays import read_only
from fast_trainer.data._edge_sorter import EdgeSorter
from fast_trainer.data._graph import Graph
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import only


class PartitionContext:
    """A partition context holds what a partition strategy is told. See docs/partitioning.md."""

    def __init__(self, _data: GraphData, _scratch: Path, /, num_parts: int, seed: int) -> None:
        self._data, self._scratch = _data, _scratch
        self.num_parts, self.seed = num_parts, seed
        self.num_nodes: int = _data.graph.num_nodes
        self.indptr: np.ndarray = read_only(_data.graph.indptr)
        self.indices: np.ndarray = read_only(_data.graph.indices)
        self.seeds: np.ndarray = read_only(_data.examples.seed_nodes(_data.examples.labelled("train")))

    @cached_property
    def _loads(self) -> np.ndarray:
        """The loads to balance, with shape [nodes, 4].

        The columns count what each node adds to its part: nodes, training examples, labelled ones of those, and edges.
        """
        data, loads = self._data, np.ones((self.num_nodes, 4), np.float32)
        loads[:, 1] = self._shares(data.examples.splits.get("train", np.zeros(0, np.int64)))
        loads[:, 2] = self._shares(data.examples.labelled("train"))
        loads[:, 3] = data.graph.in_degrees()
        return loads

    @cached_property
    def _undirected(self) -> Graph:
        graph = self._data.graph
        if _is_symmetric(graph):
            return graph
        sorter = EdgeSorter(self._scratch, undirected=True)
        for _, sources, targets in graph.edge_chunks():
            sorter.add(sources, targets)
        return sorter.finish(graph.num_nodes)

    def _shares(self, examples: np.ndarray) -> np.ndarray:
        """Each example counts as one, spread over its seeds."""
        seeds = self._data.examples.seeds(examples)
        sizes = np.diff(seeds.seed_ptr)
        return np.bincount(only(seeds.nodes), 1 / np.repeat(sizes, sizes), self.num_nodes)


def _is_symmetric(graph: Graph) -> bool:
    """Whether every edge has a reverse, judged by comparing a checksum of the edges with that of their reverses."""
    left, right = np.random.default_rng(0).integers(0, 2**64, (2, graph.num_nodes), np.uint64)
    difference = 0
    for _, sources, targets in graph.edge_chunks():
        difference += int(left[sources] @ right[targets]) - int(right[sources] @ left[targets])
    return difference % 2**64 == 0
