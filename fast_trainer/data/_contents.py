"""Everything that a dataset holds. `Dataset` is the public face of this record."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._arrays import concatenated_ranges, first_outside
from fast_trainer.data._features import NUM_DEGREE_FEATURES, Features, degree_features
from fast_trainer.data._graph import Graph
from fast_trainer.data._labels import Labels
from fast_trainer.data._splits import checked_splits, select, split_name


@dataclass(frozen=True, eq=False)
class Ragged:
    """Lists of different lengths: list i is values[offsets[i]:offsets[i + 1]]."""

    offsets: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, rows: np.ndarray) -> "Ragged":
        starts = self.offsets[rows]
        positions, offsets = concatenated_ranges(starts, self.offsets[rows + 1] - starts)
        return Ragged(offsets, self.values[positions])

    def text(self, row: int) -> str:
        """List `row` read as UTF-8."""
        return self.values[self.offsets[row] : self.offsets[row + 1]].tobytes().decode(errors="replace")

    def check(self, name: str) -> None:
        offsets = self.offsets
        if offsets[0] != 0 or offsets[-1] != len(self.values) or (offsets[1:] < offsets[:-1]).any():
            raise InputError(f"The offsets of the {name} do not ascend from 0 to {len(self.values)}.")


@dataclass(frozen=True, eq=False)
class Contents:
    """Labels and splits are over examples: the subgraphs if there are any, else the nodes."""

    graph: Graph
    features: Features | None = None
    labels: Labels | None = None
    splits: dict[str, np.ndarray] = field(default_factory=dict)
    node_ids: Ragged | None = None
    """The user's ids as UTF-8; None where they are the node numbers."""
    subgraphs: Ragged | None = None
    subgraph_ids: Ragged | None = None
    encodings: list[dict[str, Any]] | None = None
    """How a node table's columns became the features."""
    parts: RangePartitionBook | None = None
    original_index: np.ndarray | None = None
    """Each node's number before any partitioning. Both are None in a dataset that was never partitioned."""

    def changed(self, **fields: Any) -> "Contents":
        return replace(self, **fields)

    @property
    def book(self) -> RangePartitionBook:
        return self.parts or RangePartitionBook((0, self.graph.num_nodes))

    @property
    def num_examples(self) -> int:
        return self.graph.num_nodes if self.subgraphs is None else len(self.subgraphs)

    @property
    def example_ids(self) -> Ragged | None:
        return self.node_ids if self.subgraphs is None else self.subgraph_ids

    @property
    def in_channels(self) -> int:
        width = NUM_DEGREE_FEATURES if self.features is None else self.features.width
        return width + (self.subgraphs is not None)

    @cached_property
    def model_inputs(self) -> Features:
        return self.features or degree_features(self.graph, self.book)

    def open_parts(self, rank: int, num_ranks: int) -> None:
        """Fails now, not in the middle of a run, where a rank lacks one of its feature files."""
        parts = self.book.parts_of(rank, num_ranks) if len(self.book) > 1 else range(1)
        for part in parts if self.features is not None else ():
            self.model_inputs.part(part)

    def describe_example(self, example: int) -> str:
        return str(self.first_numbers(example)) if self.example_ids is None else shown(self.example_ids.text(example))

    def first_numbers(self, examples: Any) -> Any:
        """The examples' numbers before any partitioning, which renumbers nodes but not subgraphs."""
        return examples if self.original_index is None or self.subgraphs is not None else self.original_index[examples]

    def labelled(self, split: str) -> np.ndarray:
        """A split's examples that have a label; all of them in a dataset without labels."""
        examples = self.splits.get(split, np.zeros(0, np.int64))
        return examples if self.labels is None else examples[self.labels.known(examples)]

    def seed_nodes(self, examples: np.ndarray) -> np.ndarray:
        return examples if self.subgraphs is None else self.subgraphs.take(examples).values

    def parts_of(self, examples: np.ndarray, node_parts: np.ndarray | None = None) -> np.ndarray:
        """A subgraph belongs to the first of the parts that own most of its members."""
        owners_of = self.book.owners if node_parts is None else node_parts.take
        if self.subgraphs is None:
            return owners_of(examples)
        members = self.subgraphs.take(examples)
        member_parts = owners_of(members.values)
        num_parts = int(member_parts.max(initial=0)) + 1
        rows = np.repeat(np.arange(len(examples)), np.diff(members.offsets))
        pairs, counts = np.unique(rows * num_parts + member_parts, return_counts=True)
        rows, parts = np.divmod(pairs[np.lexsort((-counts, pairs // num_parts))], num_parts)
        is_best = np.diff(rows, prepend=-1) > 0
        owners = np.zeros(len(examples), np.int64)
        owners[rows[is_best]] = parts[is_best]
        return owners

    def examples(self, selection: Any) -> np.ndarray:
        """The examples meant by a split's name, a list of ids or a boolean mask."""
        if not isinstance(selection, str):
            return select(selection, self.num_examples, "seeds")
        if split_name(selection) not in self.splits:
            known = ", ".join(self.splits) or "none; import it with --random-split"
            raise InputError(f"The dataset has no split {shown(selection)}; it has {known}.")
        return select(self.splits[split_name(selection)], self.num_examples, f"The split {selection!r}")

    def check_shapes(self) -> None:
        """The checks that take constant time."""
        self.graph.check_ends()
        num_nodes = self.graph.num_nodes
        if self.features is not None and self.features.book != self.book:
            raise InputError(f"There are {num_nodes} nodes, but {self.features.book.total} feature rows.")
        if self.original_index is not None and len(self.original_index) != num_nodes:
            raise InputError(f"There are {num_nodes} nodes, but original_index has {len(self.original_index)}.")
        if self.labels is not None:
            self.labels.check_shape(self.num_examples)
        for ids, count in ((self.node_ids, num_nodes), (self.subgraph_ids, self.num_examples)):
            if ids is not None and len(ids) != count:
                raise InputError(f"There are {len(ids)} ids where {count} are needed.")

    def check(self) -> None:
        """Reads and checks everything but the features."""
        self.check_shapes()
        self.graph.check()
        if self.labels is not None:
            self.labels.check()
        for name, lists in (
            ("ids", self.node_ids),
            ("ids", self.subgraph_ids),
            ("subgraphs", self.subgraphs),
        ):
            if lists is not None:
                lists.check(name)
        if self.subgraphs is not None and first_outside(self.subgraphs.values, 0, self.graph.num_nodes) is not None:
            raise InputError("A subgraph has a member that is not in the graph.")
        if self.original_index is not None and not _is_permutation(self.original_index):
            raise InputError("original_index does not list each node once.")
        checked_splits(self.splits, self.num_examples, self.describe_example)


def _is_permutation(numbers: np.ndarray) -> bool:
    if first_outside(numbers, 0, len(numbers)) is not None:
        return False
    seen = np.zeros(len(numbers), bool)
    seen[numbers] = True
    return bool(seen.all())
