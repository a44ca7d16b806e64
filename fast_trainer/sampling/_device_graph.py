"""A graph's arrays on a GPU, and the block extras that are looked up there."""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fast_trainer.core._errors import InputError
from fast_trainer.core._kernels import launch
from fast_trainer.data._graph import Graph
from fast_trainer.sampling._block import NO_GCN_TERMS, Extra, Extras, lacks_extra
from fast_trainer.sampling._gpu import readable_on
from fast_trainer.sampling._step import Hop

_ARRAYS: dict[str, Callable[[Graph], np.ndarray | None]] = {
    "indptr": lambda graph: graph.indptr,
    "indices": lambda graph: graph.indices,
    "weights": lambda graph: graph.weights,
    "order": lambda graph: graph.order if isinstance(graph.order, np.ndarray) else None,
    "degree": lambda graph: graph.in_degrees(),
    "gcn_norm": lambda graph: graph.gcn_terms[0],
    "gcn_loop_weight": lambda graph: graph.gcn_terms[1],
}
NODE_EXTRAS = ("src_id", "src_degree", "dst_degree", "gcn_norm", "gcn_loop_weight")
_COPIES: WeakKeyDictionary[Graph, dict[tuple[torch.device, str], Tensor | None]] = WeakKeyDictionary()


class DeviceGraph:
    """A graph as one device reads it. Each array is copied on first use, and all loaders of the graph share it."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph, self.device, self._copies = graph, device, _COPIES.setdefault(graph, {})

    def __getitem__(self, name: str) -> Tensor | None:
        """The array on the device, or in pinned memory if it does not fit there."""
        if (self.device, name) not in self._copies:
            values = _ARRAYS[name](self.graph)
            self._copies[self.device, name] = None if values is None else readable_on(self.device, values)
        return self._copies[self.device, name]

    @property
    def topology(self) -> tuple[object, ...]:
        """The fields of the kernels' `Topology`."""
        return self["indptr"], self["indices"], self.graph.indices.itemsize == 8

    def looked_up(self, name: str, positions: Tensor) -> Tensor | None:
        if (values := self[name]) is None:
            return None
        return values.index_select(0, positions.to(values.device)).to(self.device)


@dataclass(frozen=True, eq=False)
class DeviceExtras:
    """Looks up a block's node extras on the device, and leaves those of its edges to `of_edges`."""

    graph: DeviceGraph
    sources: Tensor
    num_dst: int
    of_edges: Extras
    targets: Tensor | None = None
    """The nodes of the targets' set, where that is not the sources'."""

    def __getitem__(self, name: Extra) -> Tensor | None:
        if name not in NODE_EXTRAS:
            return self.of_edges[name]
        if name == "src_id":
            return self.sources
        if name == "dst_degree":
            return self.graph.looked_up(
                "degree", (self.sources if self.targets is None else self.targets)[: self.num_dst]
            )
        if self.targets is None:
            return self.graph.looked_up("degree" if name == "src_degree" else name, self.sources)
        if name == "src_degree":
            return torch.zeros_like(self.sources)
        raise InputError(NO_GCN_TERMS)


@dataclass(frozen=True, eq=False)
class RedrawnEdges:
    """Gives the ids and weights of a block's edges by repeating its draws on the device."""

    graph: DeviceGraph
    draw: Hop
    destinations: Tensor
    indptr: Tensor
    num_edges: int

    def __getitem__(self, name: Extra) -> Tensor | None:
        if lacks_extra(self.graph.graph, name):
            return None
        num_dst, num_edges = len(self.destinations), self.num_edges
        ids, priorities = self.indptr.new_empty(num_edges), self.indptr.new_empty(num_edges * self.draw.labor)
        count = num_dst if self.draw.fanout >= 0 else num_edges
        drawn = (self.graph.topology, self.draw, None, (self.destinations, None, num_dst), self.indptr, num_edges, None)
        launch("DrawSources", ids.device, count, drawn, ids, priorities, (None, None), False, True, (None, None), None)
        if name == "original_e_id":
            positions = self.graph.looked_up("order", ids)
            return ids if positions is None else positions.long()
        return ids if name == "e_id" else self.graph.looked_up("weights", ids)
