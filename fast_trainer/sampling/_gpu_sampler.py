import time
from collections.abc import Generator, Iterable

import torch
from torch import Tensor

from fast_trainer import _native
from fast_trainer.core._errors import InputError
from fast_trainer.core._meter import Meter
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import EdgeType, only
from fast_trainer.sampling._block import Extras, HostExtras
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._gpu import Gpu, address, mismatch
from fast_trainer.sampling._host_sampler import HostSampler
from fast_trainer.sampling._sample import FusedHop, Sample, SampledHop
from fast_trainer.sampling._step import Hop, Step

_UNPLACED = -1
_MOST_NODES = 2**32 - 2


class GpuSampler:
    """Samples with the CUDA kernels. It gives the host's samples bit for bit, and checks that on the first."""

    def __init__(self, gpu: Gpu, data: GraphData, first_hop: FirstHop | None) -> None:
        self._gpu, self._data, self._first_hop, self._is_checked = gpu, data, first_hop, False
        graph = data.graph
        graph.check()
        weighting = (None, None) if first_hop is None else (first_hop.edge_weights, first_hop.source_scale)
        with gpu.working():
            self._position_of = gpu.empty(graph.num_nodes, dtype=torch.int32).fill_(_UNPLACED)
            self._marks = gpu.empty(graph.num_nodes // 32 + 1, dtype=torch.int32).zero_()
            self._arrays = [None if a is None else gpu.readable(a) for a in (graph.indptr, graph.indices, *weighting)]
        indptr, indices, *weights = map(address, self._arrays)
        self._topology = _native.DeviceTopology(indptr, indices, graph.indices.itemsize == 8)
        self._weighting = _native.DeviceWeighting(*weights) if any(weights) else None

    def samples(self, steps: Iterable[Step]) -> Generator[Sample, None, None]:
        yield from map(self._checked_sample, steps)

    def extras(self, edge_type: EdgeType, draw: Hop, sources: Tensor, num_dst: int) -> Extras:
        with self._gpu.working():
            return HostExtras(self._data.edge_sets[edge_type], draw, sources.cpu().numpy(), num_dst)

    def _checked_sample(self, step: Step) -> Sample:
        with self._gpu.working():
            try:
                sample = self._sample(step)
            except BaseException:
                self._position_of.fill_(_UNPLACED)
                self._marks.zero_()
                raise
            if not self._is_checked:
                self._compare_with_host(sample)
                self._is_checked = step.seeds.num_examples > 0
        return sample

    def _sample(self, step: Step) -> Sample:
        started, gpu, draws = time.perf_counter(), self._gpu, list(map(only, step.hops))
        nodes, hops = gpu.upload(only(step.seeds.nodes)), list[SampledHop | FusedHop]()
        gpu.kernels.place_seeds(len(nodes), address(nodes), address(self._position_of))
        for draw in draws if self._first_hop is None else draws[:-1]:
            indptr, sources, _ = self._draw(nodes, draw, None)
            nodes = self._relabel(nodes, sources)
            hops.append(SampledHop(indptr, sources, len(nodes)))
        if self._first_hop is not None:
            indptr, sources, weights = self._draw(nodes, draws[-1], self._weighting)
            hops.append(FusedHop(indptr, torch.cat([nodes, sources]), weights, draws[-1]))
        self._position_of.index_fill_(0, nodes, _UNPLACED)
        if done := gpu.work_so_far():
            done.synchronize()
        by_set = [dict.fromkeys(self._data.edge_sets, hop) for hop in hops]
        meter = Meter(sample=time.perf_counter() - started)
        return Sample(step, dict.fromkeys(self._data.node_sets, nodes), by_set, {}, meter)

    def _draw(
        self, nodes: Tensor, hop: Hop, weighting: _native.DeviceWeighting | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        gpu, counts = self._gpu, self._gpu.empty(len(nodes))
        gpu.kernels.count_draws(len(nodes), self._topology, hop.native(), address(nodes), address(counts))
        indptr, total = _offsets_of(counts)
        sources, priorities = gpu.empty(total), gpu.empty(total * hop.labor)
        weights = None if weighting is None else gpu.empty(total, dtype=torch.float32)
        arrays = map(address, (nodes, indptr, sources, priorities, weights))
        gpu.kernels.draw_sources(
            len(nodes), self._topology, hop.native(), weighting or _native.DeviceWeighting(0, 0), *arrays
        )
        return indptr, sources, weights

    def _relabel(self, nodes: Tensor, sources: Tensor) -> Tensor:
        """Turns `sources` into positions, and returns the longer list of nodes."""
        gpu, num_words = self._gpu, len(self._marks)
        marks, position_of, counts = address(self._marks), address(self._position_of), gpu.empty(num_words)
        gpu.kernels.mark_new(len(sources), address(sources), position_of, marks)
        gpu.kernels.count_marks(num_words, marks, address(counts))
        before, num_new = _offsets_of(counts)
        if len(nodes) + num_new > _MOST_NODES:
            raise InputError("A batch would hold over 4 billion nodes; lower the batch size or the fanouts.")
        longer = torch.cat([nodes, gpu.empty(num_new)])
        gpu.kernels.append_new(num_words, marks, address(before), len(nodes), address(longer), position_of)
        gpu.kernels.relabel(len(sources), address(sources), position_of)
        return longer

    def _compare_with_host(self, sample: Sample) -> None:
        (expected,) = HostSampler(self._data, len(sample.hops), first_hop=self._first_hop).samples([sample.step])
        if not torch.equal(only(sample.nodes).cpu(), only(expected.nodes)):
            raise mismatch("its nodes")
        for found, hop in zip(map(only, sample.hops), map(only, expected.hops), strict=True):
            if not torch.equal(found[0].cpu(), hop[0]) or not torch.equal(found[1].cpu(), hop[1]):
                raise mismatch("its edges")


def _offsets_of(counts: Tensor) -> tuple[Tensor, int]:
    """Reading the total makes this thread wait for its stream."""
    offsets = counts.new_zeros(len(counts) + 1)
    torch.cumsum(counts, 0, out=offsets[1:])
    return offsets, int(offsets[-1])
