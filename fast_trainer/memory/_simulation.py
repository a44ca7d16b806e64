"""Runs a trace through a ledger, with a clock in place of tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fast_trainer.memory._eviction import Policy, Victim
from fast_trainer.memory._ledger import Ledger
from fast_trainer.memory._trace import Operator, Trace
from fast_trainer.memory._values import Node, Value


@dataclass(frozen=True)
class Schedule:
    """A schedule lists the evictions and prefetches to make, and the policy for any further evictions."""

    policy: Policy
    releases: Mapping[int, bool] = field(default_factory=dict)
    """The values to release after their last forward use, the most useful first, and whether each is swapped."""
    prefetches: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """The swapped values to fetch before each operator."""


class Simulation:
    """A simulation predicts the time and peak memory of a traced step under a schedule. It implements `Effects`."""

    def __init__(self, trace: Trace, limit: float, schedule: Schedule) -> None:
        self._trace, self._rate, self.schedule = trace, trace.swap_rate or math.inf, schedule
        self.ledger = Ledger(self, limit, schedule.policy, trace.swap_rate)
        self.ledger.planned_release, self.ledger.on_eviction = self._planned_release, self._note_eviction
        self.seconds = 0.0
        self.replays = 0
        self.levels: list[int] = []
        """The most bytes held at each operator, with the replays before it."""
        self.made_by: dict[int, str] = {}
        self.released_before: dict[int, int] = {}
        """The operator before which each saved value has had its last forward use."""
        self.used_before: dict[int, int] = {}
        self.first_evictions: dict[int, bool] = {}
        """The evictions that came before a value's first backward use, which a plan can make right after its release.
        """
        self._level = 0
        self._stored_at = self._fetched_at = 0.0
        self._arrivals: dict[Value, float] = {}

    def run(
        self, until_operator: int | None = None, ceiling: float = math.inf, replays: float = math.inf
    ) -> "Simulation":
        """Plays the trace.

        It stops early above `ceiling` bytes or `replays` replays, since hopeless runs take longest.
        """
        ledger = self.ledger
        for event in self._trace.events:
            if ledger.peak > ceiling or self.replays > replays:
                break
            if not isinstance(event, Operator):
                if event.kind == "use":
                    self.used_before.setdefault(ledger.tickets[event.argument].number, ledger.num_operators)
                getattr(ledger, event.kind)(event.argument)
            elif ledger.num_operators == until_operator:
                break
            else:
                self._operate(event)
        return self

    def _operate(self, operator: Operator) -> None:
        for number in self.schedule.prefetches.get(self.ledger.num_operators, ()):
            self.ledger.prefetch(number)
        need = operator.new_bytes + operator.grown + operator.scratch + operator.kept
        copied = self.ledger.prepare(operator.overwritten, need)
        for value in self.ledger.record(operator, copied):
            self.made_by[value.number] = operator.name
        self.seconds += operator.seconds
        self.levels.append(self._level)
        self._level = 0

    def _planned_release(self, value: Value) -> Victim | None:
        if value.number in self.released_before or value.number in self.used_before:
            return None
        self.released_before[value.number] = self.ledger.num_operators
        is_swapped = self.schedule.releases.get(value.number)
        return None if is_swapped is None else Victim(value, is_swapped)

    def _note_eviction(self, victim: Victim) -> None:
        if victim.value.number in self.released_before and victim.value.number not in self.used_before:
            self.first_evictions.setdefault(victim.value.number, victim.is_swapped)

    def allocating(self, used: int, more: int) -> None:
        self._level = max(self._level, used + more)

    def free(self, value: Value) -> None:
        """Freeing takes no simulated time."""

    def replay(self, node: Node, consumed: list[Value], wanted: list[Value]) -> None:
        self.seconds += node.operator.seconds
        self.replays += 1

    def start_storing(self, value: Value) -> None:
        self._arrivals[value] = self._stored_at = max(self.seconds, self._stored_at) + value.size / self._rate

    def start_fetching(self, value: Value) -> None:
        self._arrivals[value] = self._fetched_at = max(self.seconds, self._fetched_at) + value.size / self._rate

    def is_moving(self, value: Value) -> bool:
        return self._arrivals[value] > self.seconds

    def wait(self, value: Value) -> None:
        self.seconds = max(self.seconds, self._arrivals[value])
