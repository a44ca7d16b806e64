"""Which rank has which part of a layer's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from fast_trainer.core._book import RangePartitionBook
from fast_trainer.parallel._grid import Box


@dataclass(frozen=True)
class BySamples:
    """This placement gives each rank some whole samples of the batch."""

    counts: tuple[int, ...]
    """These are the samples of a full batch that each rank gets."""

    @classmethod
    def even(cls, batch_size: int, width: int, num_ranks: int) -> "BySamples":
        """Shares the batch evenly among the first `width` ranks."""
        return cls((*RangePartitionBook.even(batch_size, width).sizes, *[0] * (num_ranks - width)))

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        return tuple(rank for rank, count in enumerate(self.counts) if count)

    def book(self, count: int) -> RangePartitionBook:
        """Returns each rank's rows in a batch of `count` samples. A short batch is shared in the same proportions."""
        return RangePartitionBook.in_proportion(count, self.counts)

    def boxes(self, shape: Sequence[int]) -> dict[int, Box]:
        rows = self.book(shape[0]).ranges
        return {rank: (rows[rank], *map(range, shape[1:])) for rank in self.ranks}


@dataclass(frozen=True)
class ByTiles:
    """This placement splits a layer's output into even tiles over some ranks, as a `Grid` does."""

    ranks: tuple[int, ...]
    tiles: tuple[int, ...]

    def boxes(self, shape: Sequence[int]) -> dict[int, Box]:
        axes = [RangePartitionBook.even(*pair).ranges for pair in zip(shape, self.tiles, strict=True)]
        return dict(zip(self.ranks, product(*axes), strict=True))


Placement = BySamples | ByTiles
