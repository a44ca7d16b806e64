"""PyG's sampler interface, over the C++ core."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.sampler.base import BaseSampler, NodeSamplerInput, NumNeighbors, SamplerOutput, SubgraphType
from torch_geometric.utils import to_edge_index

from fast_trainer import _native
from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._options import fanout_list, one_of
from fast_trainer.data._arrays import as_numpy, packed
from fast_trainer.pyg._slicing import ADJACENCIES, PlainAttribute

Fanouts: TypeAlias = Sequence[int] | NumNeighbors
SubgraphJob: TypeAlias = "_native.Job[_native.PreparedSubgraph]"


def new_key(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu" if generator is None else generator.device))


@dataclass(eq=False, repr=False)
class SubgraphSampler(BaseSampler):
    """Draws subgraphs in the C++ core. Edges keep their ids in `data`, so there is no `edge_permutation`."""

    data: Data
    fanouts: Fanouts
    input_time: Tensor | None
    replace: bool
    subgraph_type: SubgraphType | str
    disjoint: bool
    temporal_strategy: str
    time_attr: str | None
    weight_attr: str | None
    max_idle: int
    edge_permutation = None

    def __post_init__(self) -> None:
        kind = getattr(self.subgraph_type, "value", self.subgraph_type)
        self.subgraph_type = one_of("directional", "bidirectional", "induced")("subgraph_type", kind)
        self._latest = one_of("uniform", "last")("temporal_strategy", self.temporal_strategy) == "last"
        self.disjoint = bool(self.disjoint) or self.time_attr is not None
        self._node_times: np.ndarray | None = None
        sources, targets = _sources_and_targets(self.data)
        times = None if self.time_attr is None else self._edge_times(self.data, self.time_attr, sources)
        weights = None if self.weight_attr is None else _weights(self.data, self.weight_attr)
        self._edges = _native.EdgeList(sources, targets, times, weights, self.data.num_nodes or 0)
        self.num_neighbors = self.fanouts

    @property
    def num_neighbors(self) -> NumNeighbors:
        return self.fanouts

    @num_neighbors.setter
    def num_neighbors(self, given: Fanouts) -> None:
        given = given.values if isinstance(given, NumNeighbors) else given
        fanouts = [] if isinstance(given, Sequence) and not given else list(fanout_list("num_neighbors", given))
        options = self.subgraph_type == "induced", bool(self.replace), self.disjoint, self._latest, self.max_idle
        self.maker, self.fanouts = _native.SubgraphMaker(self._edges, fanouts, *options), NumNeighbors(fanouts)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def job(self, seeds: NodeSamplerInput, key: int, attributes: Sequence[PlainAttribute] = ()) -> SubgraphJob:
        """The work of sampling around `seeds` and of gathering the subgraph's rows of `attributes`."""
        nodes, times = packed(seeds.node.numpy(), np.int64), None
        if seeds.time is not None:
            times = self._as_integers(as_numpy(seeds.time, "input_time"))
        elif self._node_times is not None:
            times = self._node_times[nodes]
        return self.maker.job(nodes, times, key, [(each.name, each.table, each.of_edges) for each in attributes])

    def output(self, seeds: NodeSamplerInput, made: _native.PreparedSubgraph) -> SamplerOutput:
        edge_index, has_hops = torch.from_numpy(made.edge_index().reshape(2, -1)), self.subgraph_type == "directional"
        out = SamplerOutput(
            node=torch.from_numpy(made.nodes()),
            row=edge_index[0],
            col=edge_index[1],
            edge=torch.from_numpy(made.edge_ids()),
            batch=torch.from_numpy(made.seed_of()) if self.disjoint else None,
            num_sampled_nodes=made.node_counts() if has_hops else None,
            num_sampled_edges=made.edge_counts() if has_hops else None,
            metadata=(seeds.input_id, seeds.time),
        )
        return out.to_bidirectional() if self.subgraph_type == "bidirectional" else out

    def sample_from_nodes(self, index: NodeSamplerInput) -> SamplerOutput:
        return self.output(index, self.job(index, new_key()).run())

    def sample_from_edges(self, index: object, neg_sampling: object = None) -> SamplerOutput:
        raise InputError("Sampling from edges is not supported for now.")

    def _edge_times(self, data: Data, name: str, sources: np.ndarray) -> np.ndarray:
        """Returns each edge's time. If the times are on the nodes, an edge takes the time of its source."""
        if name not in data or not (data.is_node_attr(name) or data.is_edge_attr(name)):
            raise InputError(f"time_attr is {shown(name)}, which is no attribute of the nodes or of the edges.")
        times = _vector(data, name)
        given = [times] if self.input_time is None else [times, as_numpy(self.input_time, "input_time")]
        if any(np.isnan(values).any() for values in given):
            raise InputError(f"The times in {shown(name)} or input_time hold NaN.")
        self._has_fractions = any(values.dtype.kind == "f" for values in given)
        if data.is_node_attr(name):
            if data.num_nodes == data.num_edges and "node" not in name:
                warnings.warn(
                    f"time_attr {shown(name)} is ambiguous, because there are as many edges as nodes. As in PyG, it is "
                    "taken for the nodes' times. Name it 'edge_time' or 'node_time' to say which it is.",
                    stacklevel=5,
                )
            self._node_times = self._as_integers(times)
            return self._node_times.take(sources, mode="clip")
        if self.input_time is None:
            raise InputError(f"time_attr {shown(name)} is on the edges, so the seeds need input_time.")
        return self._as_integers(times)

    def _as_integers(self, times: np.ndarray) -> np.ndarray:
        """Maps times to int64 values that sort in the same order, because the core compares only those."""
        if not self._has_fractions:
            return packed(times.reshape(-1), np.int64)
        bits = (times.reshape(-1).astype(np.float64) + 0.0).view(np.int64)
        return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)


def _sources_and_targets(data: Data) -> tuple[np.ndarray, np.ndarray]:
    name = next((name for name in ADJACENCIES if name in data), None)
    if name is None and data.edge_index is None:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    pairs = as_numpy(data.edge_index if name is None else to_edge_index(data[name])[0], "edge_index")
    if pairs.ndim != 2 or len(pairs) != 2 or (pairs.size and pairs.dtype.kind not in "iu"):
        raise InputError(f"edge_index is {pairs.dtype} of shape {pairs.shape}, but must be [2, edges] whole numbers.")
    first, second = (packed(nodes, np.int64) for nodes in pairs)
    return (second, first) if name == "adj_t" else (first, second)


def _vector(data: Data, name: str) -> np.ndarray:
    values = as_numpy(data[name], name)
    if values.dtype.kind not in "biuf" or values.size != len(values):
        raise InputError(f"{name} is {values.dtype} of shape {values.shape}, but must be one number for each.")
    return values.reshape(-1)


def _weights(data: Data, name: str) -> np.ndarray:
    if name not in data or len(data[name]) != data.num_edges:
        raise InputError(f"weight_attr is {shown(name)}, which is no attribute of the edges.")
    weights = packed(_vector(data, name), np.float32)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"The weights in {shown(name)} must be finite and at least 0.")
    return weights
