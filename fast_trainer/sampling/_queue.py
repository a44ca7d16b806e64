"""Feeds steps to the C++ threads, and takes back what they prepare."""

from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from fast_trainer import _native
from fast_trainer.data._contents import Contents, Ragged
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._hops import Hop


class GlobalBatch(NamedTuple):
    examples: np.ndarray
    ranks: np.ndarray
    """Who takes each example."""


class Step(NamedTuple):
    examples: np.ndarray
    hops: list[Hop]
    recording: _native.Recording | None = None
    whole: GlobalBatch | None = None


class Sampled(Protocol):
    @property
    def step(self) -> Step: ...

    @property
    def nodes(self) -> np.ndarray: ...

    @property
    def reads(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The nodes whose rows it needs. If fused, its own and then each edge's source, with the edges' offsets."""


class Prepared(NamedTuple):
    arrays: _native.PreparedBatch
    step: Step
    seed_ptr: np.ndarray
    fused: bool

    @property
    def nodes(self) -> np.ndarray:
        return self.arrays.nodes()

    @property
    def reads(self) -> tuple[np.ndarray, np.ndarray | None]:
        if not self.fused:
            return self.nodes, None
        indptr, nodes, _ = self.arrays.hops()[-1]
        return nodes, indptr


@dataclass(frozen=True)
class StepQueue:
    maker: _native.BatchMaker
    subgraphs: Ragged | None
    num_threads: int
    prefetch: int
    fused: bool

    @classmethod
    def of_samples(
        cls, contents: Contents, num_hops: int, num_threads: int, first_hop: FirstHop | None = None
    ) -> "StepQueue":
        """Gathers neither features nor labels."""
        fused = None if first_hop is None else first_hop.native()
        maker = _native.BatchMaker(contents.graph.native(), None, None, False, num_hops, num_threads + 4, fused)
        return cls(maker, contents.subgraphs, num_threads, num_threads + 1, fused is not None)

    def prepared(self, steps: Iterable[Step]) -> Generator[Prepared, None, None]:
        """The threads live from the first batch until the generator ends or is closed."""
        capacity = max(1, self.prefetch)
        queue = _native.BatchQueue(self.maker, min(self.num_threads, capacity), capacity)
        remaining = iter(steps)
        submitted: deque[tuple[Step, np.ndarray]] = deque()

        def fill(limit: int) -> None:
            for step in islice(remaining, max(0, limit - len(submitted))):
                submitted.append((step, self._submit(queue, step)))

        try:
            while True:
                fill(capacity)
                if not submitted:
                    return
                # Handed over through a list, so that this frame does not keep the buffers.
                ready = [Prepared(queue.take(), *submitted.popleft(), self.fused)]
                fill(self.prefetch)
                yield ready.pop()
        finally:
            queue.close()

    def _submit(self, queue: _native.BatchQueue, step: Step) -> np.ndarray:
        """Returns the step's `seed_ptr`."""
        hops = [hop.native() for hop in step.hops]
        if self.subgraphs is None:
            queue.submit(step.examples, None, step.examples, hops, step.recording)
            return np.arange(len(step.examples) + 1)
        members = self.subgraphs.take(step.examples)
        queue.submit(members.values, members.offsets, step.examples, hops, step.recording)
        return members.offsets
