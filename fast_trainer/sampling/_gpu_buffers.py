from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from fast_trainer.core._errors import InputError
from fast_trainer.core._kernels import launch
from fast_trainer.sampling._device_graph import DeviceGraph
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._room import Room
from fast_trainer.sampling._sample import FusedHop, SampledHop
from fast_trainer.sampling._step import Hop

_UNPLACED = -1
_MOST_NODES = 2**32 - 2


class SampleBuffers:
    """Buffers of fixed room, and the launches that sample into them. Those never depend on a batch.

    The seeds and keys are read from `inputs`. All results lie in `results`, so that one copy saves them.
    """

    def __init__(self, graph: DeviceGraph, room: Room, draws: Sequence[Hop], first_hop: FirstHop | None) -> None:
        if room.nodes[-1] > _MOST_NODES:
            raise InputError("A batch would hold over 4 billion nodes; lower the batch size or the fanouts.")
        self.room, self._graph, self._draws, self._is_fused = room, graph, draws, first_hop is not None
        self._weighting = (
            graph["weights"] if first_hop is not None and first_hop.edge_weights is not None else None,
            graph["gcn_norm"] if first_hop is not None and first_hop.source_scale is not None else None,
        )
        self._has_weights = any(array is not None for array in self._weighting)
        lengths = [len(room.nodes) + len(room.edges), room.nodes[-1]]
        for hop, num_edges in enumerate(room.edges):
            lengths += [room.nodes[hop] + 1, num_edges + room.nodes[hop] * self._fuses(hop)]
        lengths.append(room.edges[-1] // 2 * self._has_weights)
        # Each array starts at a multiple of 16 bytes.
        self._spans = list(zip(accumulate((n + n % 2 for n in lengths), initial=0), lengths, strict=False))
        num_nodes, longs = graph.graph.num_nodes, {"dtype": torch.int64, "device": graph.device}
        self.inputs = torch.zeros(1 + len(draws) + room.nodes[0], **longs)  # type: ignore[call-overload]
        self.results = self.inputs.new_zeros(sum(self._spans[-1]))
        self._position_of = self.inputs.new_full((num_nodes,), _UNPLACED, dtype=torch.int32)
        self._marks = self.inputs.new_zeros(num_nodes // 32 + 1, dtype=torch.int32)
        self._counts, self._sums = self.inputs.new_zeros(2, max(len(self._marks), room.nodes[-1] + 1))
        self._priorities = self.inputs.new_zeros(max(room.edges) * any(draw.labor for draw in draws))

    @staticmethod
    def inputs_for(seeds: np.ndarray, draws: Sequence[Hop]) -> np.ndarray:
        """What the start of `inputs` must hold."""
        return np.concatenate([np.array([len(seeds), *(draw.key for draw in draws)], np.uint64).view(np.int64), seeds])

    def sample(self) -> None:
        room, device, positions = self.room, self._graph.device, (self._position_of, self._marks)
        sizes, ids, *arrays, weights = (self.results[start : start + length] for start, length in self._spans)
        lists = [(ids, sizes[level:], size) for level, size in enumerate(room.nodes)]
        launch(
            "PlaceSeeds", device, room.nodes[0], self.inputs, self.inputs[1 + len(self._draws) :], lists[0], positions
        )
        for hop, (draw, indptr, out) in enumerate(zip(self._draws, arrays[::2], arrays[1::2], strict=True)):
            edge_room, num_edges, drawing = (
                room.edges[hop],
                sizes[len(room.nodes) + hop :],
                (self._graph.topology, draw),
            )
            launch("CountDraws", device, len(indptr), drawing, lists[hop], self._counts)
            torch.cumsum(self._counts[: len(indptr)], 0, out=indptr)
            count = max(room.nodes[hop], edge_room * (draw.fanout < 0))
            fields = (drawing, self.inputs[1 + hop :], lists[hop], indptr, edge_room, num_edges, out, self._priorities)
            if self._fuses(hop):
                as_floats = weights.view(torch.float32) if self._has_weights else None
                launch("DrawSources", device, count, fields, (None, None), True, False, self._weighting, as_floats)
                break
            launch("DrawSources", device, count, fields, positions, False, False, (None, None), None)
            num_words = len(self._marks)
            launch("CountMarks", device, num_words, self._marks, self._counts)
            torch.cumsum(self._counts[:num_words], 0, out=self._sums[:num_words])
            launch("AppendNew", device, num_words, positions, self._sums, num_words, lists[hop], lists[hop + 1])
            launch("Relabel", device, edge_room, out, num_edges, edge_room, self._position_of)
        launch("Unplace", device, room.nodes[-1], lists[-1], self._position_of)

    def sizes_in(self, results: Tensor) -> Tensor:
        return results[: self._spans[0][1]]

    def used(self, sizes: list[int]) -> Room:
        return Room(tuple(sizes[: len(self.room.nodes)]), tuple(sizes[len(self.room.nodes) :]))

    def unpacked(self, results: Tensor, used: Room, last_draw: Hop) -> tuple[Tensor, list[SampledHop | FusedHop]]:
        """The nodes and hops in a copy of `results`, without their padding."""
        _, nodes, *starts, weights_start = (start for start, _ in self._spans)
        hops: list[SampledHop | FusedHop] = []
        for hop, (first, second, num_edges) in enumerate(zip(starts[::2], starts[1::2], used.edges, strict=True)):
            indptr = results[first : first + used.nodes[hop] + 1]
            if self._fuses(hop):
                weights = results[weights_start:].view(torch.float32)[:num_edges] if self._has_weights else None
                hops.append(
                    FusedHop(indptr, results[second : second + used.nodes[hop] + num_edges], weights, last_draw)
                )
            else:
                hops.append(SampledHop(indptr, results[second : second + num_edges], used.nodes[hop + 1]))
        return results[nodes : nodes + used.nodes[-1]], hops

    def _fuses(self, hop: int) -> bool:
        return self._is_fused and hop == len(self._draws) - 1
