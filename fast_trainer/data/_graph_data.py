from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._examples import Examples, NodeExamples
from fast_trainer.data._features import NUM_DEGREE_FEATURES, Encoding, Features, degree_features
from fast_trainer.data._graph import Graph
from fast_trainer.data._labels import Labels
from fast_trainer.data._ragged import Ragged
from fast_trainer.data._sets import PLAIN_EDGES, PLAIN_NODES, EdgeSet, EdgeType, NodeSet, only
from fast_trainer.data._splits import checked_splits, select, split_name


@dataclass(frozen=True, eq=False)
class GraphData:
    """Everything that a dataset holds, as `dataset.json` lists it. `Dataset` is its public face."""

    node_sets: dict[str, NodeSet]
    edge_sets: dict[EdgeType, EdgeSet]
    examples: Examples

    @classmethod
    def plain(
        cls,
        graph: Graph,
        features: Features | None = None,
        labels: Labels | None = None,
        splits: dict[str, np.ndarray] | None = None,
        *,
        encodings: list[Encoding] | None = None,
    ) -> "GraphData":
        """One node set and one edge set, with the nodes as examples."""
        nodes = NodeSet(graph.num_nodes, features, encodings=encodings)
        return cls({PLAIN_NODES: nodes}, {PLAIN_EDGES: graph}, NodeExamples(labels=labels, splits=splits or {}))

    def with_nodes(self, **fields: Any) -> "GraphData":
        """A copy with other fields in the examples' node set."""
        return replace(self, node_sets=self.node_sets | {self.examples.node_set: replace(self.nodes, **fields)})

    def with_examples(self, examples: Examples | None = None, /, **fields: Any) -> "GraphData":
        """A copy with other examples, or with other fields in its own."""
        return replace(self, examples=replace(examples or self.examples, **fields))

    @property
    def nodes(self) -> NodeSet:
        """The node set that the examples are drawn from."""
        return self.node_sets[self.examples.node_set]

    @property
    def graph(self) -> Graph:
        """The edges of a plain graph."""
        return only(self.edge_sets)

    @property
    def book(self) -> RangePartitionBook:
        return self.nodes.book

    @property
    def num_examples(self) -> int:
        return self.examples.count(self.nodes)

    @property
    def example_ids(self) -> Ragged | None:
        return self.examples.ids(self.nodes)

    @property
    def in_channels(self) -> int:
        width = NUM_DEGREE_FEATURES if self.nodes.features is None else self.nodes.features.width
        return width + self.examples.marks_seeds

    @cached_property
    def model_inputs(self) -> dict[str, Features]:
        """The rows that a model gets for each node set: its features, or else its degrees."""
        sets = self.node_sets.items()
        return {name: nodes.features or degree_features(self.graph, nodes.book) for name, nodes in sets}

    def open_parts(self, rank: int, num_ranks: int) -> None:
        """Fails now, not in the middle of a run, where a rank lacks one of its feature files."""
        for features in filter(None, (nodes.features for nodes in self.node_sets.values())):
            for part in features.book.parts_of(rank, num_ranks) if len(features.book) > 1 else range(1):
                features.part(part)

    def first_numbers(self, rows: np.ndarray) -> np.ndarray:
        """The examples' numbers before any partitioning."""
        return self.examples.first_numbers(self.nodes, rows)

    def parts_of(self, rows: np.ndarray) -> np.ndarray:
        return self.examples.parts(rows, self.book.owners)

    def select(self, selection: Any) -> np.ndarray:
        """The examples meant by a split's name, a list of ids or a boolean mask."""
        splits = self.examples.splits
        if not isinstance(selection, str):
            return select(selection, self.num_examples, "seeds")
        if split_name(selection) not in splits:
            known = ", ".join(splits) or "none; import it with --random-split"
            raise InputError(f"The dataset has no split {shown(selection)}; it has {known}.")
        return select(splits[split_name(selection)], self.num_examples, f"The split {selection!r}")

    def check_shapes(self) -> None:
        """The checks that take constant time."""
        for edges in self.edge_sets.values():
            edges.check_ends()
        for nodes in self.node_sets.values():
            nodes.check_shapes()
        self.examples.check_shapes(self.nodes)

    def check(self) -> None:
        """Reads and checks everything but the features."""
        self.check_shapes()
        for edges in self.edge_sets.values():
            edges.check()
        for nodes in self.node_sets.values():
            nodes.check()
        self.examples.check(self.nodes)
        checked_splits(self.examples.splits, self.num_examples, self._describe_example)

    def _describe_example(self, row: int) -> str:
        ids = self.example_ids
        return str(self.first_numbers(np.array(row))) if ids is None else shown(ids.text(row))
