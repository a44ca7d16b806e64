from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch_geometric import loader
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler.base import BaseSampler, NodeSamplerInput, SubgraphType

from fast_trainer import _native
from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._arrays import as_numpy
from fast_trainer.data._splits import select
from fast_trainer.pyg._sampler import Fanouts, SubgraphJob, SubgraphSampler, new_key
from fast_trainer.pyg._slicing import AnyOutput, Gathered, PlainAttribute, as_plain, sliceable, sliced_data
from fast_trainer.pyg._stores import AnyData, Key, node_counts
from fast_trainer.sampling._threads import run_in_order

_BATCHES_IN_USE = 3
_Request = tuple[NodeSamplerInput, list[PlainAttribute]]


@dataclass
class _Pass(Iterator[AnyData]):
    """One pass over a loader. Like torch's iterators, it has the loader's length."""

    _batches: Iterator[AnyData]
    _loader: Sized

    def __next__(self) -> AnyData:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


class NeighborLoader(loader.NeighborLoader):
    """PyG's NeighborLoader on the C++ sampler. `num_workers` counts threads.

    The edges are always sorted, whatever `is_sorted` promises. Transforms run in the calling thread.
    """

    def __init__(
        self,
        data: AnyData,
        num_neighbors: Fanouts,
        input_nodes: ArrayLike | str | tuple[str, ArrayLike | None] | None = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[AnyData], object] | None = None,
        transform_sampler_output: Callable[[AnyOutput], AnyOutput] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: BaseSampler | None = None,
        directed: bool = True,
        **kwargs: Any,
    ) -> None:
        if not isinstance(data, Data | HeteroData):
            raise InputError(f"{type(data).__name__} is not supported: this loader takes a Data or a HeteroData.")
        counts = node_counts(data)
        seed_type, given = _type_and_nodes(input_nodes, list(counts))
        seeds = _checked_inputs(given, input_time, counts[seed_type])
        max_idle = kwargs.get("num_workers", 0) * (kwargs.get("prefetch_factor") or 2) + _BATCHES_IN_USE
        kind = subgraph_type if directed else "induced"
        options = input_time, replace, kind, disjoint, temporal_strategy, time_attr, weight_attr, max_idle
        super().__init__(
            data,
            num_neighbors,
            seeds if seed_type is None else (seed_type, seeds),
            None if input_time is None else torch.as_tensor(input_time),
            time_attr=time_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=neighbor_sampler or SubgraphSampler(data, num_neighbors, *options),
            **kwargs,
        )
        if isinstance(self.node_sampler, SubgraphSampler):
            self.node_sampler.check_seed_type(seed_type)

    def __iter__(self) -> Iterator[AnyData]:
        if not isinstance(self.node_sampler, SubgraphSampler):
            return super().__iter__()
        # The key is drawn now, so that the training loop's random numbers do not depend on the threads' progress.
        key, positions = new_key(self.generator), self.sampler if self.batch_sampler is None else self.batch_sampler
        prefetch = self.num_workers * (self.prefetch_factor or 0)
        results = run_in_order(self._jobs(iter(positions), key), self.num_workers, prefetch)
        return _Pass(starmap(self._finish_job, results), self)

    def filter_fn(self, out: AnyOutput) -> AnyData:
        return self._batch(out, {}) if isinstance(self.node_sampler, SubgraphSampler) else super().filter_fn(out)

    def _is_final(self, of_edges: bool) -> bool:
        """Whether a job's nodes, or its edges, reach the batch unchanged, so that the job can gather their rows."""
        return not (self.transform_sampler_output or (of_edges and self.node_sampler.subgraph_type == "bidirectional"))

    def _jobs(self, positions: Iterable[list[int]], key: int) -> Iterator[tuple[_Request, SubgraphJob]]:
        attributes = [
            each for each in sliceable(self.data, self.node_sampler.weight_attr) if self._is_final(each.of_edges)
        ]
        for step, index in enumerate(positions):
            seeds = self.input_data[index]
            plain = [found for each in attributes if (found := as_plain(self.data, each))]
            yield (seeds, plain), self.node_sampler.job(seeds, _native.derive(key, step), plain)

    def _finish_job(self, request: _Request, made: _native.PreparedSubgraph) -> AnyData:
        seeds, plain = request
        gathered = {(each.key, each.name): each.as_tensor(rows) for each, rows in zip(plain, made.rows(), strict=True)}
        if self._is_final(of_edges=True):
            gathered |= {(key, "edge_index"): index for key, index in self.node_sampler.edge_indices(made).items()}
        return self._batch(self.node_sampler.output(seeds, made), gathered)

    def _batch(self, out: AnyOutput, gathered: Gathered) -> AnyData:
        out = self.transform_sampler_output(out) if self.transform_sampler_output else out
        sampler = self.node_sampler
        batch = sliced_data(self.data, out, self.input_data.input_type, gathered, sampler.maker, sampler.weight_attr)
        batch = batch if self.transform is None else self.transform(batch)
        pins = self.pin_memory and torch.cuda.is_available() and hasattr(batch, "pin_memory")
        return batch.pin_memory() if pins else batch


def _type_and_nodes(given: Any, node_types: list[Key]) -> tuple[Key, ArrayLike | None]:
    if node_types == [None]:
        return None, given
    pair = (given, None) if isinstance(given, str) else given
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise InputError(f"On a HeteroData, input_nodes must be a node type or (type, nodes); it has {node_types}.")
    if pair[0] not in node_types:
        raise InputError(f"input_nodes names the node type {shown(pair[0])}, but the graph has {node_types}.")
    return pair[0], pair[1]


def _checked_inputs(given: ArrayLike | None, times: Tensor | None, num_nodes: int) -> Tensor:
    """Returns the input nodes as a tensor. A mask stays a mask, because PyG then uses node ids as `input_id`."""
    nodes = np.arange(num_nodes) if given is None else select(given, num_nodes, "input_nodes")
    if times is not None and len(times) != len(nodes):
        raise InputError(f"input_time has {len(times)} entries, but there are {len(nodes)} input nodes.")
    if given is not None and (mask := as_numpy(given, "input_nodes")).dtype == bool:
        return torch.tensor(mask.reshape(-1))
    return torch.tensor(nodes)
