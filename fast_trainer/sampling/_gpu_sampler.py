"""Sampling with the CUDA kernels. It gives the CPU's batches, bit for bit."""

import time
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fast_trainer import _native
from fast_trainer.core._errors import InputError
from fast_trainer.data._contents import Contents
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._gpu import Gpu, address, mismatch
from fast_trainer.sampling._hops import Hop
from fast_trainer.sampling._queue import Prepared, Step, StepQueue

_UNPLACED = -1
_MOST_NODES = 2**32 - 2


class GpuHop(NamedTuple):
    indptr: Tensor
    indices: Tensor
    """For a fused hop, the destinations' nodes and then each edge's source."""
    num_sources: int


@dataclass
class GpuSample:
    step: Step
    n_id: Tensor
    nodes: np.ndarray
    hops: list[GpuHop]
    weights: Tensor | None
    fused: bool
    gpu: Gpu
    seconds: float
    reference: Prepared | None = None
    """The CPU's sample, for the first batch."""

    @property
    def reads(self) -> tuple[np.ndarray, np.ndarray | None]:
        if not self.fused:
            return self.nodes, None
        with self.gpu.working():
            return self.hops[-1].indices.cpu().numpy(), self.hops[-1].indptr.cpu().numpy()


class GpuSampler:
    def __init__(self, gpu: Gpu, contents: Contents, first_hop: FirstHop | None) -> None:
        self._gpu, self._contents, self._first_hop, self._is_checked = gpu, contents, first_hop, False
        graph = contents.graph
        graph.check()
        weighting = (None, None) if first_hop is None else (first_hop.edge_weights, first_hop.source_scale)
        with gpu.working():
            self._position_of = gpu.empty(graph.num_nodes, dtype=torch.int32).fill_(_UNPLACED)
            self._marks = gpu.empty(graph.num_nodes // 32 + 1, dtype=torch.int32).zero_()
            self._arrays = [None if a is None else gpu.readable(a) for a in (graph.indptr, graph.indices, *weighting)]
        indptr, indices, *weights = map(address, self._arrays)
        self._topology = _native.DeviceTopology(indptr, indices, graph.indices.itemsize == 8)
        self._weighting = _native.DeviceWeighting(*weights) if any(weights) else None

    def samples(self, steps: Iterable[Step]) -> Generator[GpuSample, None, None]:
        yield from map(self._checked_sample, steps)

    def _checked_sample(self, step: Step) -> GpuSample:
        with self._gpu.working():
            try:
                sample = self._sample(step)
            except BaseException:
                self._position_of.fill_(_UNPLACED)
                self._marks.zero_()
                raise
            if not self._is_checked:
                sample.reference = self._compared_with_cpu(sample)
                self._is_checked = len(step.examples) > 0
        return sample

    def _sample(self, step: Step) -> GpuSample:
        started, gpu, fused = time.perf_counter(), self._gpu, self._first_hop is not None
        nodes, hops, weights = gpu.upload(step.examples), [], None
        gpu.kernels.place_seeds(len(nodes), address(nodes), address(self._position_of))
        for hop in step.hops[: len(step.hops) - fused]:
            indptr, sources, _ = self._draw(nodes, hop, None)
            nodes = self._relabel(nodes, sources)
            hops.append(GpuHop(indptr, sources, len(nodes)))
        if fused:
            indptr, sources, weights = self._draw(nodes, step.hops[-1], self._weighting)
            hops.append(GpuHop(indptr, torch.cat([nodes, sources]), len(nodes)))
        self._position_of.index_fill_(0, nodes, _UNPLACED)
        return GpuSample(step, nodes, nodes.cpu().numpy(), hops, weights, fused, gpu, time.perf_counter() - started)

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

    def _compared_with_cpu(self, sample: GpuSample) -> Prepared:
        (expected,) = StepQueue.of_samples(self._contents, len(sample.hops), 1, self._first_hop).prepared([sample.step])
        if not np.array_equal(sample.nodes, expected.nodes):
            raise mismatch("its nodes")
        for found, (indptr, indices, _) in zip(sample.hops, expected.arrays.hops(), strict=True):
            if not np.array_equal(found.indptr.cpu(), indptr) or not np.array_equal(found.indices.cpu(), indices):
                raise mismatch("its edges")
        return expected


def _offsets_of(counts: Tensor) -> tuple[Tensor, int]:
    """Reading the total makes this thread wait for its stream."""
    offsets = counts.new_zeros(len(counts) + 1)
    torch.cumsum(counts, 0, out=offsets[1:])
    return offsets, int(offsets[-1])
