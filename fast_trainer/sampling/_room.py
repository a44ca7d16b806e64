import math
from collections.abc import Iterable
from typing import NamedTuple

from fast_trainer.sampling._sample import Sample, SampledHop

BATCHES_SEEN_AHEAD = 12
_MARGIN, _GRANULE = 1.04, 32


class Room(NamedTuple):
    """The sizes of a batch, or of the fixed buffers that hold one."""

    nodes: tuple[int, ...]
    """The seeds, and then all nodes after each hop that is not fused. Each of these has a count for every node set."""
    edges: tuple[int, ...]
    """For each hop, from the seeds outwards, and within it for each relation."""

    @classmethod
    def used_by(cls, sample: Sample) -> "Room":
        counts = {name: len(sample.step.seeds.nodes.get(name, ())) for name in sample.nodes}
        nodes, edges = list(counts.values()), list[int]()
        for hops in sample.hops:
            sampled = {key.source: hop.num_sources for key, hop in hops.items() if isinstance(hop, SampledHop)}
            counts |= sampled
            nodes += counts.values() if sampled else ()
            edges += (int(hop.indptr[-1]) for hop in hops.values())
        return cls(tuple(nodes), tuple(edges))

    @classmethod
    def around(cls, batches: Iterable["Room"]) -> "Room":
        """Room for these batches, and for nearly all others like them."""
        nodes, edges = (tuple(map(max, zip(*sizes, strict=True))) for sizes in zip(*batches, strict=True))
        return cls(nodes, edges).times(_MARGIN)

    def times(self, factor: float) -> "Room":
        """Larger sizes that all differ, so that a tensor's length tells which count belongs to it.

        Of two counts, the later one stays the larger if it was at least as large.
        """
        sizes: list[int] = []
        for size in (*self.nodes, *self.edges):
            size = _GRANULE * (math.floor(size * factor) // _GRANULE + 1)
            while size in sizes:
                size += _GRANULE
            sizes.append(size)
        return Room(tuple(sizes[: len(self.nodes)]), tuple(sizes[len(self.nodes) :]))

    def holds(self, batch: "Room") -> bool:
        """Whether the batch fits with a slot to spare everywhere, which padding edges need."""
        return all(used < room for used, room in zip(sum(batch, ()), sum(self, ()), strict=True))
