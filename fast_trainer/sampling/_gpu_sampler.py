import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from fast_trainer.core import _capture
from fast_trainer.core._errors import first_line
from fast_trainer.core._meter import Meter
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import EdgeType
from fast_trainer.sampling._block import Extras
from fast_trainer.sampling._device_graph import DeviceGraph, RedrawnEdges
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._gpu import Gpu, KernelMismatch
from fast_trainer.sampling._gpu_buffers import SampleBuffers
from fast_trainer.sampling._host_sampler import HostSampler
from fast_trainer.sampling._room import BATCHES_SEEN_AHEAD, Room
from fast_trainer.sampling._sample import Sample, SampledHop
from fast_trainer.sampling._step import Step

_MOST_AHEAD = 2


class _Launched(NamedTuple):
    """A sample that the GPU may still be making."""

    step: Step
    buffers: SampleBuffers
    results: Tensor
    sizes: Tensor
    """On the host, and valid after `done`."""
    done: torch.cuda.Event | None


class GpuSampler:
    """Samples with the CUDA kernels, a few steps ahead, so that a sample's sizes are there before the host needs them.

    The first steps are sampled on the host too. They decide the buffers' room, and the kernels must match them bit
    for bit. With `graphed`, a sample is one replay of a CUDA graph.
    """

    def __init__(
        self, gpu: Gpu, data: GraphData, first_hop: FirstHop | None, prefetch: int, graphed: bool, num_threads: int = 1
    ) -> None:
        self._num_threads = num_threads
        self._gpu, self._data, self._first_hop, self._graphed = gpu, data, first_hop, graphed
        self._ahead = min(prefetch, _MOST_AHEAD)
        self._buffers: SampleBuffers | None = None
        self._fill: Callable[[], None]
        for edges in data.edge_sets.values():
            edges.check()

    def samples(self, steps: Iterable[Step]) -> Generator[Sample, None, None]:
        remaining, launched = iter(steps), deque[_Launched]()
        first = list(islice(remaining, BATCHES_SEEN_AHEAD if self._buffers is None else 0))
        if first:
            self._make_room(first)
        for step in chain(first, remaining):
            launched.append(self._launch(step))
            if len(launched) > self._ahead:
                yield self._finished(launched.popleft())
        while launched:
            yield self._finished(launched.popleft())

    def extras(self, sample: Sample, hop: int, edge_type: EdgeType) -> Extras:
        edges, nodes = sample.hops[hop][edge_type], sample.nodes[edge_type.target]
        num_edges = len(edges.indices) if isinstance(edges, SampledHop) else len(edges.reads) - len(nodes)
        draw, destinations = sample.step.hops[hop][edge_type], nodes[: len(edges.indptr) - 1]
        graph = DeviceGraph(self._data.edge_sets[edge_type], self._gpu.device)
        return RedrawnEdges(graph, draw, destinations, edges.indptr, num_edges)

    def _make_room(self, steps: list[Step]) -> None:
        """Sets up buffers that hold these steps and all earlier ones, and checks them against the host."""
        on_host = HostSampler(self._data, len(steps[0].hops), self._num_threads, len(steps), self._first_hop)
        expected = list(on_host.samples(steps))
        room = Room.around(chain(map(Room.used_by, expected), [self._buffers.room] if self._buffers else []))
        with self._gpu.working():
            buffers = SampleBuffers(self._data, self._gpu.device, room, steps[0].hops, self._first_hop)
        self._buffers, self._fill = buffers, buffers.sample
        try:
            self._compare(expected[0])
        except BaseException:
            self._buffers = None
            raise
        # While a capture is under way, no other thread may draw random numbers, and the model does.
        if self._graphed and threading.current_thread() is threading.main_thread():
            try:
                with self._gpu.working(), _capture.apart_from_dropout(self._gpu.device):
                    self._fill = _capture.capture(buffers.sample, self._gpu.device)
                self._compare(expected[-1])
            except RuntimeError as error:
                warnings.warn(f"The GPU sampler runs without a CUDA graph: {first_line(error)}", stacklevel=1)
                self._graphed = False
                self._make_room(steps)

    def _launch(self, step: Step) -> _Launched:
        if (buffers := self._buffers) is None or not buffers.holds_seeds(step):
            self._make_room([step])
            return self._launch(step)
        inputs = torch.from_numpy(buffers.inputs_for(step))
        with self._gpu.working():
            try:
                buffers.inputs.copy_(inputs.pin_memory() if buffers.inputs.is_cuda else inputs, True)
                self._fill()
            except BaseException:
                self._buffers = None  # An interrupted sample leaves its nodes marked.
                raise
            results = buffers.results.clone()
            sizes = buffers.sizes_in(results).to("cpu", non_blocking=True)
            return _Launched(step, buffers, results, sizes, self._gpu.work_so_far())

    def _finished(self, launched: _Launched) -> Sample:
        started = time.perf_counter()
        while (sample := self._if_it_fitted(launched)) is None:
            if launched.buffers is self._buffers:
                self._make_room([launched.step])
            launched = self._launch(launched.step)
        sample.meter.seconds["sample"] += time.perf_counter() - started
        return sample

    def _if_it_fitted(self, launched: _Launched) -> Sample | None:
        step, buffers, results, sizes, done = launched
        if done is not None:
            done.synchronize()
        if not buffers.room.holds(used := buffers.used(sizes.tolist())):
            return None
        return Sample(step, *buffers.unpacked(results, used, step), {}, Meter())

    def _compare(self, expected: Sample) -> None:
        sample = self._if_it_fitted(self._launch(expected.step))
        if sample is None or not all(map(_are_equal, sample.nodes.values(), expected.nodes.values())):
            raise KernelMismatch("its nodes")
        for found, hops in zip(sample.hops, expected.hops, strict=True):
            if not all(
                _are_equal(found[key][0], hop[0]) and _are_equal(found[key][1], hop[1]) for key, hop in hops.items()
            ):
                raise KernelMismatch("its edges")


def _are_equal(on_device: Tensor, on_host: Tensor) -> bool:
    return torch.equal(on_device.cpu(), on_host)
