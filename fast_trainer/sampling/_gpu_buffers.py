from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from fast_trainer.core._errors import InputError
from fast_trainer.core._kernels import launch
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import EdgeType
from fast_trainer.sampling._device_graph import DeviceGraph
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._room import Room
from fast_trainer.sampling._sample import FusedHop, SampledHop
from fast_trainer.sampling._step import Hop, Step

_UNPLACED = -1
_MOST_NODES = 2**32 - 2
_NO_SEEDS = np.zeros(0, np.int64)

Hops = list[dict[EdgeType, SampledHop | FusedHop]]


class SampleBuffers:
    """Buffers of fixed room, and the launches that sample into them. Those never depend on a batch.

    The seeds and keys are read from `inputs`. All results lie in `results`, so that one copy saves them.
    A level of a node set is its seeds, or all of its nodes after some hop.
    """

    def __init__(
        self,
        data: GraphData,
        device: torch.device,
        room: Room,
        draws: Sequence[Mapping[EdgeType, Hop]],
        first_hop: FirstHop | None,
    ) -> None:
        if max(room.nodes) > _MOST_NODES:
            raise InputError("A batch would hold over 4 billion nodes; lower the batch size or the fanouts.")
        self.room, self._device, self._draws, self._is_fused = room, device, draws, first_hop is not None
        self._graphs = {key: DeviceGraph(edges, device) for key, edges in data.edge_sets.items()}
        graph = next(iter(self._graphs.values()))
        self._weighting = (
            graph["weights"] if first_hop is not None and first_hop.edge_weights is not None else None,
            graph["gcn_norm"] if first_hop is not None and first_hop.source_scale is not None else None,
        )
        self._has_weights = any(array is not None for array in self._weighting)
        # Where each count stands among those of a room.
        self._levels = {name: range(n, len(room.nodes), len(data.node_sets)) for n, name in enumerate(data.node_sets)}
        hops = [(hop, key) for hop in range(len(draws)) for key in data.edge_sets]
        self._hops = {hop: number for number, hop in enumerate(hops)}
        self._spans = self._laid_out()
        self.results = torch.zeros(sum(self._spans["weights"]), dtype=torch.int64, device=device)
        self.inputs = self.results.new_zeros(len(self._levels) + len(hops) + sum(room.nodes[: len(self._levels)]))
        self._positions = {
            name: (
                self.inputs.new_full((nodes.count,), _UNPLACED, dtype=torch.int32),
                self.inputs.new_zeros(nodes.count // 32 + 1, dtype=torch.int32),
            )
            for name, nodes in data.node_sets.items()
        }
        most_words = max(len(marks) for _, marks in self._positions.values())
        self._counts, self._sums = self.inputs.new_zeros(2, max(most_words, max(room.nodes) + 1))
        has_labor = any(draw.labor for hop in draws for draw in hop.values())
        self._priorities = self.inputs.new_zeros(max(room.edges) * has_labor)

    def holds_seeds(self, step: Step) -> bool:
        return all(len(seeds) < self.room.nodes[self._levels[name][0]] for name, seeds in step.seeds.nodes.items())

    def inputs_for(self, step: Step) -> np.ndarray:
        """Each set's number of seeds, each draw's key, and then each set's seeds in their room."""
        seeds = [step.seeds.nodes.get(name, _NO_SEEDS) for name in self._levels]
        header = np.array([*map(len, seeds), *(step.hops[hop][key].key for hop, key in self._hops)], np.uint64)
        padded = (np.pad(nodes, (0, room - len(nodes))) for nodes, room in zip(seeds, self.room.nodes, strict=False))
        return np.concatenate([header.view(np.int64), *padded])

    def sample(self) -> None:
        first_seeds = accumulate(self.room.nodes, initial=len(self._levels) + len(self._hops))
        for (number, name), first in zip(enumerate(self._levels), first_seeds, strict=False):
            seeds, given = self._nodes(name, 0), (self.inputs[number:], self.inputs[first:])
            launch("PlaceSeeds", self._device, seeds[-1], *given, seeds, self._positions[name])
        for hop in range(len(self._draws)):
            for key in self._graphs:
                self._draw(hop, key)
            if not self._fuses(hop):
                self._add_sources(hop)
        for name, (position_of, _) in self._positions.items():
            nodes = self._nodes(name, -1)
            launch("Unplace", self._device, nodes[-1], nodes, position_of)

    def sizes_in(self, results: Tensor) -> Tensor:
        return results[: self._spans["sizes"][1]]

    def used(self, sizes: list[int]) -> Room:
        return Room(tuple(sizes[: len(self.room.nodes)]), tuple(sizes[len(self.room.nodes) :]))

    def unpacked(self, results: Tensor, used: Room, step: Step) -> tuple[dict[str, Tensor], Hops]:
        """The nodes and hops in a copy of `results`, without their padding."""

        def first(length: int, array: object) -> Tensor:
            return results[self._spans[array][0] :][:length]

        hops: Hops = [{} for _ in self._draws]
        for (hop, key), number in self._hops.items():
            num_dst, num_edges = used.nodes[self._levels[key.target][hop]], used.edges[number]
            indptr = first(num_dst + 1, ("indptr", number))
            if self._fuses(hop):
                weights = first(num_edges, "weights").view(torch.float32)[:num_edges] if self._has_weights else None
                reads = first(num_dst + num_edges, ("edges", number))
                hops[hop][key] = FusedHop(indptr, reads, weights, step.hops[hop][key])
            else:
                num_src = used.nodes[self._levels[key.source][hop + 1]]
                hops[hop][key] = SampledHop(indptr, first(num_edges, ("edges", number)), num_src)
        return {name: first(used.nodes[levels[-1]], ("nodes", name)) for name, levels in self._levels.items()}, hops

    def _laid_out(self) -> dict[object, tuple[int, int]]:
        """The start and the length of each array in `results`. Each starts at a multiple of 16 bytes."""
        room = self.room
        lengths: dict[object, int] = {"sizes": len(room.nodes) + len(room.edges)}
        lengths |= {("nodes", name): room.nodes[levels[-1]] for name, levels in self._levels.items()}
        for (hop, key), number in self._hops.items():
            num_dst = room.nodes[self._levels[key.target][hop]]
            lengths["indptr", number] = num_dst + 1
            lengths["edges", number] = room.edges[number] + num_dst * self._fuses(hop)
        lengths["weights"] = room.edges[-1] // 2 * self._has_weights
        starts = accumulate((length + length % 2 for length in lengths.values()), initial=0)
        return {array: (start, length) for (array, length), start in zip(lengths.items(), starts, strict=False)}

    def _array(self, array: object) -> Tensor:
        start, length = self._spans[array]
        return self.results[start : start + length]

    def _nodes(self, name: str, level: int) -> tuple[Tensor, Tensor, int]:
        """The fields of the kernels' `Nodes`."""
        place = self._levels[name][level]
        return self._array(("nodes", name)), self._array("sizes")[place:], self.room.nodes[place]

    def _edges(self, hop: int, key: EdgeType) -> tuple[Tensor, Tensor, int]:
        """A hop's sources in one relation, their count and their room."""
        number = self._hops[hop, key]
        count = self._array("sizes")[len(self.room.nodes) + number :]
        return self._array(("edges", number)), count, self.room.edges[number]

    def _draw(self, hop: int, key: EdgeType) -> None:
        number, draw, targets = self._hops[hop, key], self._draws[hop][key], self._nodes(key.target, hop)
        drawing, indptr = (self._graphs[key].topology, draw), self._array(("indptr", number))
        launch("CountDraws", self._device, len(indptr), drawing, targets, self._counts)
        torch.cumsum(self._counts[: len(indptr)], 0, out=indptr)
        (out, num_edges, room), own_key = self._edges(hop, key), self.inputs[len(self._levels) + number :]
        count = max(targets[-1], room * (draw.fanout < 0))
        fields = (drawing, own_key, targets, indptr, room, num_edges, out, self._priorities)
        if self._fuses(hop):
            weights = self._array("weights").view(torch.float32) if self._has_weights else None
            launch("DrawSources", self._device, count, fields, (None, None), True, False, self._weighting, weights)
        else:
            positions = self._positions[key.source]
            launch("DrawSources", self._device, count, fields, positions, False, False, (None, None), None)

    def _add_sources(self, hop: int) -> None:
        """Appends the nodes that a hop's draws have marked, and turns its sources into positions."""
        for name, positions in self._positions.items():
            num_words, levels = len(positions[1]), (self._nodes(name, hop), self._nodes(name, hop + 1))
            launch("CountMarks", self._device, num_words, positions[1], self._counts)
            torch.cumsum(self._counts[:num_words], 0, out=self._sums[:num_words])
            launch("AppendNew", self._device, num_words, positions, self._sums, num_words, *levels)
        for key in self._graphs:
            edges = self._edges(hop, key)
            launch("Relabel", self._device, edges[-1], edges, self._positions[key.source][0])

    def _fuses(self, hop: int) -> bool:
        return self._is_fused and hop == len(self._draws) - 1
