"""The graph of a step's values, and the chains of operators that bring absent ones back."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from fast_trainer.memory._trace import Operator


@dataclass(eq=False, slots=True)
class Value:
    number: int
    size: int
    is_outside: bool = False
    """Its storage is older than the step, and costs nothing."""
    producer: "Node | None" = None
    """Set only while everything that the producer read can be had again."""
    readers: list["Node"] = field(default_factory=list)
    tickets: list[int] = field(default_factory=list)
    is_live: bool = True
    """The program holds it, so evicting it would free nothing."""
    is_resident: bool = True
    is_stored: bool = False
    locks: int = 0

    @property
    def is_absent(self) -> bool:
        return not (self.is_resident or self.is_stored)

    @property
    def is_recoverable(self) -> bool:
        return self.is_stored or self.producer is not None


@dataclass(eq=False, slots=True)
class Node:
    """A call of an operator that can be replayed."""

    index: int
    operator: Operator
    reads: list[Value]
    overwritten: list[Value]
    results: list[Value]


def chain_to(values: list[Value], stops_at_saved: bool = False) -> set[Node]:
    """The calls that make these values from those that are resident or stored."""
    nodes: set[Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [read for read in node.reads if read.is_absent and not (stops_at_saved and read.tickets)]
    return nodes


def dependants(value: Value, newest: float = float("inf")) -> Iterator[Value]:
    """The values, up to the number `newest`, whose chains start from this one."""
    seen: set[Node] = set()
    pending = [value]
    while pending:
        for node in pending.pop().readers:
            if node not in seen:
                seen.add(node)
                for result in node.results:
                    if result.producer is node and result.number <= newest:
                        yield result
                        if result.is_absent:
                            pending.append(result)


def lose(value: Value) -> None:
    """Notes that an absent value cannot be had again, and so neither can be what was made from it."""
    for orphan in list(dependants(value)):
        orphan.producer = None
