"""How many ranks each layer gets."""

from collections import defaultdict
from typing import Any, NamedTuple

from fast_trainer.vision._costs import Costs, Progress
from fast_trainer.vision._placement import BySamples

# A layer below this share of the step may use any number of ranks. It wastes next to nothing, and narrowing it would
# cost two transfers.
_NEGLIGIBLE_SHARE = 0.001
_MOST_PARTIAL_PLANS = 2000
_ALL_WIDTHS_UP_TO = 8


class LayerFacts(NamedTuple):
    """This is what a strategy is told about one layer."""

    name: str
    operation: str
    inputs: list[int]
    shape: tuple[int, ...]
    parameter_bytes: int


class PlanContext:
    """A plan context holds what a planning strategy is told. See docs/cnn.md."""

    def __init__(self, _costs: Costs, /, ranks: int, batch_size: int, amplification: float) -> None:
        self._costs, self.ranks, self.batch_size, self.amplification = _costs, ranks, batch_size, amplification
        self.layers = [
            LayerFacts(layer.name, layer.operation, list(sources), layer.shape, layer.parameter_bytes)
            for layer, sources in zip(_costs.layers, _costs.sources, strict=True)
        ]

    def seconds(self, layer: int, samples: int) -> float:
        return self._costs.seconds(layer, samples)


def candidate_widths(ranks: int, batch_size: int) -> list[int]:
    """Returns the widths to consider. A layer's width is the number of ranks that it runs on."""
    most = min(ranks, batch_size)
    return [
        width for width in range(1, most + 1) if width <= _ALL_WIDTHS_UP_TO or width.bit_count() == 1 or width == most
    ]


def data_parallel(context: PlanContext) -> list[int]:
    return [min(context.ranks, context.batch_size)] * len(context.layers)


def allowed_placements(context: PlanContext) -> list[list[BySamples]]:
    """Returns for each layer the placements whose total rank time stays within the allowed amplification."""
    size, numbers = context.batch_size, range(len(context.layers))
    candidates = [BySamples.even(size, width, context.ranks) for width in candidate_widths(context.ranks, size)]
    alone = [context.seconds(number, size) for number in numbers]
    negligible = _NEGLIGIBLE_SHARE * sum(alone)
    return [
        [
            each
            for each in candidates
            if alone[number] <= negligible
            or len(each.ranks) * context.seconds(number, max(each.counts)) <= context.amplification * alone[number]
        ]
        for number in numbers
    ]


_Readers = frozenset[tuple[int, BySamples]]
"""These pairs give, for the layers not yet placed, each placement in which their output is wanted."""
_Partial = tuple[Progress, Any]
"""A partial plan is its predicted time, and its placements as a linked list."""


def burst(context: PlanContext) -> list[Any]:
    """Finds the fastest allowed plan, by dynamic programming from the last layer to the first.

    Of the partial plans that want the same from earlier layers, it keeps those that no other beats
    both in time so far and in that time with the link's backlog. That is exact, up to a cap on their number.
    """
    costs, allowed = context._costs, allowed_placements(context)
    fronts: dict[_Readers, list[_Partial]] = {frozenset(): [(Progress(), None)]}
    for number in reversed(range(len(allowed))):
        longer: defaultdict[_Readers, list[_Partial]] = defaultdict(list)
        for wanted, partials in fronts.items():
            readers = frozenset(where for layer, where in wanted if layer == number)
            rest = frozenset(pair for pair in wanted if pair[0] != number)
            for own in allowed[number]:
                cost, needs = (
                    costs.of(number, own, readers),
                    rest.union((source, own) for source in costs.sources[number]),
                )
                longer[needs] += [(cost.after(progress), (own, later)) for progress, later in partials]
        fronts = _capped({wanted: _unbeaten(partials) for wanted, partials in longer.items()})
    _, chain = min(fronts[frozenset()], key=lambda partial: partial[0].total)
    plan = []
    while chain is not None:
        own, chain = chain
        plan.append(own.counts)
    return plan


def _unbeaten(partials: list[_Partial]) -> list[_Partial]:
    kept: list[_Partial] = []
    for partial in sorted(partials, key=lambda partial: partial[0]):
        if not kept or partial[0].total < kept[-1][0].total:
            kept.append(partial)
    return kept


def _capped(fronts: dict[_Readers, list[_Partial]]) -> dict[_Readers, list[_Partial]]:
    """Caps the number of partial plans.

    It keeps the fronts that want the fewest different placements, and an even spread of each front's plans.
    """
    if sum(map(len, fronts.values())) <= _MOST_PARTIAL_PLANS:
        return fronts
    order = sorted(fronts, key=lambda wanted: (len({where for _, where in wanted}), fronts[wanted][-1][0].total))
    order = order[: _MOST_PARTIAL_PLANS // 4]
    each = _MOST_PARTIAL_PLANS // len(order)
    return {wanted: [*fronts[wanted][: -1 : -(len(fronts[wanted]) // -each)], fronts[wanted][-1]] for wanted in order}
