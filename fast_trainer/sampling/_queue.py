"""Feeds steps to the C++ threads, and takes back what they prepare."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple, Protocol

import numpy as np

from fast_trainer import _native
from fast_trainer.data._contents import Contents, Ragged
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._hops import Hop
from fast_trainer.sampling._threads import run_in_order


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
        """Gathers no features."""
        fused = None if first_hop is None else first_hop.native()
        maker = _native.BatchMaker(contents.graph.native(), None, False, num_hops, num_threads + 4, fused)
        return cls(maker, contents.subgraphs, num_threads, num_threads + 1, fused is not None)

    def prepared(self, steps: Iterable[Step]) -> Generator[Prepared, None, None]:
        """The threads live from the first batch until the generator ends or is closed."""
        with closing(run_in_order(map(self._job, steps), self.num_threads, self.prefetch)) as results:
            yield from starmap(lambda tag, arrays: Prepared(arrays, tag[0], tag[1], self.fused), results)

    def _job(self, step: Step) -> tuple[tuple[Step, np.ndarray], "_native.Job[_native.PreparedBatch]"]:
        """The step's job, tagged with the step and its `seed_ptr`."""
        hops = [hop.native() for hop in step.hops]
        if self.subgraphs is None:
            return (step, np.arange(len(step.examples) + 1)), self.maker.job(step.examples, None, hops, step.recording)
        members = self.subgraphs.take(step.examples)
        return (step, members.offsets), self.maker.job(members.values, members.offsets, hops, step.recording)
