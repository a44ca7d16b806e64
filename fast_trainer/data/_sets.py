"""The node sets and edge sets of a graph. A plain graph has one of each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._errors import InputError
from fast_trainer.data._arrays import first_outside
from fast_trainer.data._features import Encoding, Features
from fast_trainer.data._graph import Graph
from fast_trainer.data._ragged import Ragged

K = TypeVar("K")
V = TypeVar("V")


class EdgeType(NamedTuple):
    """The key of an edge set: its own name between those of the node sets that it joins."""

    source: str
    name: str
    target: str


PLAIN_NODES = "node"
PLAIN_EDGES = EdgeType(PLAIN_NODES, "edge", PLAIN_NODES)

EdgeSet = Graph
"""An edge set's arrays: the CSR by target, and the weights, times and features."""


def only(by_set: Mapping[K, V]) -> V:
    """The one entry of a mapping by set, for code that handles only plain graphs."""
    (value,) = by_set.values()
    return value


@dataclass(frozen=True, eq=False)
class NodeSet:
    """The nodes of one type, which are numbered from 0."""

    count: int
    features: Features | None = None
    ids: Ragged | None = None
    """The user's ids as UTF-8; None where they are the node numbers."""
    encodings: list[Encoding] | None = None
    """How a node table's columns became the features."""
    parts: RangePartitionBook | None = None
    original_index: np.ndarray | None = None
    """Each node's number before any partitioning. This and `parts` are None if there never was one."""
    times: np.ndarray | None = None
    draw_keys: np.ndarray | None = None
    """In a graph with times, what stands for each node in a random draw; see `in_time_order`."""

    @property
    def book(self) -> RangePartitionBook:
        return self.parts or RangePartitionBook((0, self.count))

    def check_shapes(self) -> None:
        if self.features is not None and self.features.book != self.book:
            raise InputError(f"There are {self.count} nodes, but {self.features.book.total} feature rows.")
        if self.original_index is not None and len(self.original_index) != self.count:
            raise InputError(f"There are {self.count} nodes, but original_index has {len(self.original_index)}.")
        for name, values in (("times", self.times), ("draw keys", self.draw_keys)):
            if values is not None and len(values) != self.count:
                raise InputError(f"There are {self.count} nodes, but {len(values)} {name}.")
        check_id_count(self.ids, self.count)

    def check(self) -> None:
        if self.ids is not None:
            self.ids.check("ids")
        if self.original_index is not None and not _is_permutation(self.original_index):
            raise InputError("original_index does not list each node once.")


def check_id_count(ids: Ragged | None, count: int) -> None:
    if ids is not None and len(ids) != count:
        raise InputError(f"There are {len(ids)} ids where {count} are needed.")


def _is_permutation(numbers: np.ndarray) -> bool:
    if first_outside(numbers, 0, len(numbers)) is not None:
        return False
    seen = np.zeros(len(numbers), bool)
    seen[numbers] = True
    return bool(seen.all())
