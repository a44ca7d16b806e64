"""The uneven all-to-all that moves rows between their owners."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._errors import TrainingError, first_line


class PeerError(TrainingError):
    """This error means that the failure was caused by another rank."""


def left_early(rank: int) -> PeerError:
    return PeerError(f"Rank {rank} left its pass over the loader early; all ranks must take the same batches.")


@dataclass(frozen=True)
class Channel:
    """A channel exchanges host arrays between ranks, under a message tag of its own.

    One thread may use it alongside all other traffic. It always uses gloo, because NCCL would deadlock if two threads
    issued calls in different orders on different ranks.
    """

    group: Any
    tag: int

    def exchange(self, outgoing: Sequence[np.ndarray], incoming: Sequence[np.ndarray]) -> None:
        """Sends outgoing[r] to rank r and fills incoming[r] from it. Both ends must know each size."""
        self.start(outgoing, incoming)()

    def start(self, outgoing: Sequence[np.ndarray], incoming: Sequence[np.ndarray]) -> Callable[[], None]:
        """Starts an exchange, and returns a function that waits for it to finish."""
        rank, size = self.group.rank(), self.group.size()
        incoming[rank][...] = outgoing[rank]
        waits = []
        # Receives are posted first, because gloo holds a message back until its receive is posted.
        for post, arrays in ((self.group.recv, incoming), (self.group.send, outgoing)):
            for peer in ((rank + distance) % size for distance in range(1, size)):
                if arrays[peer].size:
                    waits.append((peer, self._with(peer, post, [_bytes_of(arrays[peer])], peer, self.tag)))

        def finish() -> None:
            for peer, work in waits:
                self._with(peer, work.wait)

        return finish

    def _with(self, peer: int, call: Callable[..., Any], *arguments: Any) -> Any:
        """Makes a call that involves `peer`, and reports its failure as a PeerError."""
        try:
            return call(*arguments)
        except RuntimeError as error:
            cause = first_line(error)
            raise PeerError(f"Rank {self.group.rank()} lost its exchange with rank {peer} ({cause}).") from error


def pieces(rows: np.ndarray, sizes: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    """Splits `rows` into consecutive views of the given sizes."""
    book = RangePartitionBook.from_sizes(sizes)
    return [rows[book[part]] for part in range(len(book))]


def _bytes_of(array: np.ndarray) -> torch.Tensor:
    assert array.flags.c_contiguous
    return torch.from_numpy(array.reshape(-1).view(np.uint8))
