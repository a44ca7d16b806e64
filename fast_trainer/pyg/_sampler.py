"""PyG's sampler interface, over the C++ core."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch_geometric.sampler import BaseSampler, NumNeighbors, SamplerOutput
from torch_geometric.utils import to_edge_index

from fast_trainer import _native
from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._options import fanout_list, one_of
from fast_trainer.data._arrays import as_numpy, packed

ADJACENCIES = ("adj_t", "adj")


def new_key(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu" if generator is None else generator.device))


class Sampler(BaseSampler):
    edge_permutation = None
    """Its edges come under their own ids."""

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        *,
        replace: bool,
        subgraph_type: Any,
        disjoint: bool,
        temporal_strategy: str,
        time_attr: str | None,
        weight_attr: str | None,
        input_time: Any,
        max_idle_buffers: int,
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        kinds = one_of("directional", "bidirectional", "induced")
        self._kind = kinds("subgraph_type", getattr(subgraph_type, "value", subgraph_type))
        self.disjoint = disjoint or time_attr is not None
        self._node_times: np.ndarray | None = None
        latest = one_of("uniform", "last")("temporal_strategy", temporal_strategy) == "last"
        sources, targets = edges_of(data)
        edge_times = None if time_attr is None else self._edge_times(data, time_attr, sources, input_time)
        weights = None if weight_attr is None else _weights(data, weight_attr)
        self._edges = _native.EdgeList(sources, targets, edge_times, weights, data.num_nodes or 0)
        self._options = (bool(replace), bool(self.disjoint), self._kind == "induced", latest, max_idle_buffers)
        self.num_neighbors = num_neighbors

    @property
    def num_neighbors(self) -> Any:
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, given: Any) -> None:
        given = given.values if isinstance(given, NumNeighbors) else given
        fanouts = [] if isinstance(given, Sequence) and not given else list(fanout_list("num_neighbors", given))
        self._native = _native.SubgraphSampler(self._edges, fanouts, *self._options)
        self._num_neighbors = self._arguments["num_neighbors"] = NumNeighbors(fanouts)

    def __getstate__(self) -> dict[str, Any]:
        return self._arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Sampler.__init__(self, **arguments)

    def sample_from_nodes(self, index: Any, key: int | None = None) -> SamplerOutput:
        seeds, times = packed(index.node.numpy(), np.int64), None
        if index.time is not None:
            times = self._ordered(as_numpy(index.time, "input_time"))
        elif self._node_times is not None:
            times = self._node_times[seeds]
        found = self._native.sample(seeds, times, new_key() if key is None else key)
        edge_index, has_hops = torch.from_numpy(found.edge_index().reshape(2, -1)), self._kind == "directional"
        out = SamplerOutput(
            node=torch.from_numpy(found.nodes()),
            row=edge_index[0],
            col=edge_index[1],
            edge=torch.from_numpy(found.edge_ids()),
            batch=torch.from_numpy(found.seed_of()) if self.disjoint else None,
            num_sampled_nodes=found.node_counts if has_hops else None,
            num_sampled_edges=found.edge_counts if has_hops else None,
            metadata=(index.input_id, index.time),
        )
        return out.to_bidirectional() if self._kind == "bidirectional" else out

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> SamplerOutput:
        raise InputError("Sampling from edges is not supported for now.")

    def _edge_times(self, data: Any, name: str, sources: np.ndarray, input_time: Any) -> np.ndarray:
        """With times on nodes, an edge has its source's."""
        if name not in data or not (data.is_node_attr(name) or data.is_edge_attr(name)):
            raise InputError(f"time_attr is {shown(name)}, which is no attribute of the nodes or of the edges.")
        times = _vector(data, name)
        given = [times] if input_time is None else [times, as_numpy(input_time, "input_time")]
        if any(np.isnan(values).any() for values in given):
            raise InputError(f"The times in {shown(name)} or input_time hold NaN.")
        self._has_fractions = any(values.dtype.kind == "f" for values in given)
        if data.is_node_attr(name):
            self._node_times = self._ordered(times)
            return self._node_times.take(sources, mode="clip")
        if input_time is None:
            raise InputError(f"time_attr {shown(name)} is on the edges, so the seeds need input_time.")
        return self._ordered(times)

    def _ordered(self, times: np.ndarray) -> np.ndarray:
        """Whole numbers in the same order."""
        if not self._has_fractions:
            return packed(times.reshape(-1), np.int64)
        bits = (times.reshape(-1).astype(np.float64) + 0.0).view(np.int64)
        return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)


def edges_of(data: Any) -> tuple[np.ndarray, np.ndarray]:
    """Sources and targets."""
    name = next((name for name in ADJACENCIES if name in data), None)
    if name is None and data.edge_index is None:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    pairs = as_numpy(data.edge_index if name is None else to_edge_index(data[name])[0], "edge_index")
    if pairs.ndim != 2 or len(pairs) != 2 or (pairs.size and pairs.dtype.kind not in "iu"):
        raise InputError(f"edge_index is {pairs.dtype} of shape {pairs.shape}, but must be [2, edges] whole numbers.")
    first, second = (packed(nodes, np.int64) for nodes in pairs)
    return (second, first) if name == "adj_t" else (first, second)


def _vector(data: Any, name: str) -> np.ndarray:
    values = as_numpy(data[name], name)
    if values.dtype.kind not in "biuf" or values.size != len(values):
        raise InputError(f"{name} is {values.dtype} of shape {values.shape}, but must be one number for each.")
    return values.reshape(-1)


def _weights(data: Any, name: str) -> np.ndarray:
    if name not in data or len(data[name]) != data.num_edges:
        raise InputError(f"weight_attr is {shown(name)}, which is no attribute of the edges.")
    weights = packed(_vector(data, name), np.float32)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"The weights in {shown(name)} must be finite and at least 0.")
    return weights
