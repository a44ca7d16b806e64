from collections.abc import Generator, Iterable
from typing import Protocol

import numpy as np
import torch

from fast_trainer import _native
from fast_trainer.core._generators import mapped
from fast_trainer.core._meter import Meter
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import EdgeType, only
from fast_trainer.sampling._block import Extras, HostExtras
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._sample import FusedHop, Rows, Sample, SampledHop
from fast_trainer.sampling._step import Step
from fast_trainer.sampling._threads import run_in_order

BATCHES_IN_USE = 4
"""Besides those being prepared: the consumer's batch, its last one, and two on their way to a device."""


class HostTable(Protocol):
    """Feature rows that all lie on this host, so that a sampler's thread can gather them right after sampling."""

    table: _native.Table | None
    """None if a device has all the rows."""

    def as_rows(self, sample: Sample, node_set: str, x: np.ndarray | None, aggregate: np.ndarray | None) -> Rows:
        """Gives the bytes that were gathered for a sample their type and shape."""


class HostSampler:
    """Samples on C++ threads, up to `prefetch` steps ahead."""

    def __init__(
        self,
        data: GraphData,
        num_hops: int,
        num_threads: int = 1,
        prefetch: int = 2,
        first_hop: FirstHop | None = None,
        features: HostTable | None = None,
    ) -> None:
        self._data, self._num_threads, self._prefetch = data, num_threads, prefetch
        self._features, self._is_fused = features, first_hop is not None
        table, fused = features.table if features else None, first_hop.native() if first_hop else None
        self._maker = _native.BatchMaker(
            data.graph.native(), table, data.examples.marks_seeds, num_hops, prefetch + BATCHES_IN_USE, fused
        )

    def samples(self, steps: Iterable[Step]) -> Generator[Sample, None, None]:
        """The threads live from the first batch until the generator ends or is closed."""
        return mapped(self._sample, run_in_order(map(self._job, steps), self._num_threads, self._prefetch))

    def extras(self, sample: Sample, hop: int, edge_type: EdgeType) -> Extras:
        edges, nodes = sample.hops[hop][edge_type], sample.nodes[edge_type.source].numpy()
        sources = nodes[: edges.num_sources] if isinstance(edges, SampledHop) else nodes
        draw, graph = sample.step.hops[hop][edge_type], self._data.edge_sets[edge_type]
        return HostExtras(graph, draw, sources, len(edges.indptr) - 1)

    def _job(self, step: Step) -> "tuple[Step, _native.Job[_native.PreparedBatch]]":
        hops = [only(hop).native() for hop in step.hops]
        return step, self._maker.job(only(step.seeds.nodes), step.seeds.groups, hops, step.recording)

    def _sample(self, result: tuple[Step, _native.PreparedBatch]) -> Sample:
        step, made = result
        (edge_type,), node_set = self._data.edge_sets, self._data.examples.node_set
        hops: list[SampledHop | FusedHop] = [
            SampledHop(torch.from_numpy(indptr), torch.from_numpy(indices), count)
            for indptr, indices, count in made.hops()
        ]
        if self._is_fused:
            weights = None if (raw := made.weights()) is None else torch.from_numpy(raw.view(np.float32))
            hops[-1] = FusedHop(hops[-1].indptr, hops[-1][1], weights, step.hops[-1][edge_type])
        nodes = {node_set: torch.from_numpy(made.nodes())}
        meter = Meter(sample=made.sample_seconds, gather=made.gather_seconds)
        sample = Sample(step, nodes, [{edge_type: hop} for hop in hops], {}, meter, made.allocations())
        if self._features is not None:
            sample.rows[node_set] = self._features.as_rows(sample, node_set, made.features(), made.aggregate())
        return sample
