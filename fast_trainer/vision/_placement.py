"""Which rank has which part of a layer's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product

from fast_trainer.core._book import RangePartitionBook

Box = tuple[range, ...]


def _ranges(book: RangePartitionBook) -> list[range]:
    return [range(book[part].start, book[part].stop) for part in range(len(book))]


@dataclass(frozen=True)
class BySamples:
    counts: tuple[int, ...]
    """Of a full batch, for each rank."""

    @classmethod
    def even(cls, batch_size: int, width: int, num_ranks: int) -> "BySamples":
        """On the first `width` ranks."""
        return cls((*RangePartitionBook.even(batch_size, width).sizes, *[0] * (num_ranks - width)))

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        return tuple(rank for rank, count in enumerate(self.counts) if count)

    def book(self, count: int) -> RangePartitionBook:
        """A short batch is shared in the same proportions."""
        total = sum(self.counts)
        return RangePartitionBook(tuple(end * count // total for end in accumulate(self.counts, initial=0)))

    def boxes(self, shape: Sequence[int]) -> dict[int, Box]:
        rows = _ranges(self.book(shape[0]))
        return {rank: (rows[rank], *map(range, shape[1:])) for rank in self.ranks}


@dataclass(frozen=True)
class ByTiles:
    """As on a `Grid` with even tiles."""

    ranks: tuple[int, ...]
    tiles: tuple[int, ...]

    def boxes(self, shape: Sequence[int]) -> dict[int, Box]:
        axes = [_ranges(RangePartitionBook.even(*pair)) for pair in zip(shape, self.tiles, strict=True)]
        return dict(zip(self.ranks, product(*axes), strict=True))


Placement = BySamples | ByTiles
