"""The time of a step under a plan: compute, sample transfers, and the gradient sums that compute does not hide."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from torch.nn.modules.batchnorm import _BatchNorm

from fast_trainer.vision._layers import Layer
from fast_trainer.vision._placement import BySamples
from fast_trainer.vision._profile import Link, Profile

_NO_LINK = Link(float("inf"), 0.0)


class Progress(NamedTuple):
    """This is the predicted time of the layers from the last one back to some earlier layer."""

    seconds: float = 0.0
    backlog: float = 0.0
    """The seconds that the link still needs to finish those layers' gradient sums."""

    @property
    def total(self) -> float:
        return self.seconds + self.backlog


class LayerCost(NamedTuple):
    """This is what one layer costs under a placement, in seconds."""

    compute: float
    backward: float
    """The part of `compute` behind which later layers' gradient sums hide."""
    transfer: float
    sync: float

    def after(self, later: Progress) -> Progress:
        """Adds this layer's cost to that of the `later` layers."""
        return Progress(later.seconds + self.compute + self.transfer, max(later.backlog - self.backward, 0) + self.sync)


class Costs:
    """This cost model predicts the times of layers and of whole steps from a measured profile."""

    def __init__(self, layers: Sequence[Layer], profile: Profile) -> None:
        self.layers, self._profile, self._link = layers, profile, profile.link or _NO_LINK
        numbers = {layer: number for number, layer in enumerate(layers)}
        self.sources = [[numbers[source] for source in layer.inputs] for layer in layers]
        self.of = cache(self._of)

    def seconds(self, number: int, count: int) -> float:
        """Returns the time of a layer's forward pass, backward pass and update, on a rank with `count` samples."""
        times = self._profile.layers[number]
        return (
            self._profile.at(times.forward, count)
            + self._profile.at(times.backward, count)
            + times.update * (count > 0)
        )

    def _of(self, number: int, own: BySamples, readers: frozenset[BySamples]) -> LayerCost:
        """Returns a layer's cost under the placement `own`, including the moves of its output to its readers."""
        layer, count, width = self.layers[number], max(own.counts), len(own.ranks)
        moves = sum(self._link.seconds(_most_moved(own, reader) * layer.sample_bytes) for reader in readers)
        statistics = 4 * (width - 1) * self._link.latency * isinstance(layer.module, _BatchNorm)
        return LayerCost(
            self.seconds(number, count),
            self._profile.at(self._profile.layers[number].backward, count),
            moves * (1 + layer.requires_grad) + statistics,
            self._link.seconds(2 * (width - 1) / width * layer.parameter_bytes),
        )

    def along(self, placements: Sequence[BySamples]) -> list[LayerCost]:
        readers: list[set[BySamples]] = [set() for _ in placements]
        for placement, sources in zip(placements, self.sources, strict=True):
            for source in sources:
                readers[source].add(placement)
        return [self.of(number, own, frozenset(readers[number])) for number, own in enumerate(placements)]

    def prediction(self, placements: Sequence[BySamples]) -> dict[str, float]:
        costs = self.along(placements)
        end = _end_of(reversed(costs))
        busy = sum(self.seconds(number, count) for number, own in enumerate(placements) for count in own.counts)
        return {
            "step_seconds": end.total,
            "compute_seconds": sum(cost.compute for cost in costs),
            "transfer_seconds": sum(cost.transfer for cost in costs),
            "sync_seconds": end.backlog,
            "idle_rank_seconds": max(0.0, len(placements[0].counts) * end.total - busy),
        }


def _end_of(costs: Iterable[LayerCost]) -> Progress:
    progress = Progress()
    for cost in costs:
        progress = cost.after(progress)
    return progress


@cache
def _most_moved(source: BySamples, target: BySamples) -> int:
    """Returns the most samples that any rank sends or receives."""
    total = sum(source.counts)
    held, wanted = source.book(total), target.book(total)
    return max(
        max(had, has) - max(0, min(held[rank].stop, wanted[rank].stop) - max(held[rank].start, wanted[rank].start))
        for rank, (had, has) in enumerate(zip(source.counts, target.counts, strict=True))
    )
