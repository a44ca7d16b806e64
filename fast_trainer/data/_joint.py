"""All node types in one numbering, and all relations in one graph, for code that ranks or divides them together."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from fast_trainer.core._book import RangePartitionBook
from fast_trainer.data._arrays import map_npy, offsets_of
from fast_trainer.data._graph import Graph, index_dtype
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import only


class JointNodes:
    """Numbers the nodes part by part, and within a part type by type, so that each part stays one range.

    With one type, these are the nodes' own numbers.
    """

    def __init__(self, data: GraphData) -> None:
        self._data, self._books = data, {name: nodes.book for name, nodes in data.node_sets.items()}
        self.names = tuple(self._books)
        sizes = np.array([book.sizes for book in self._books.values()]).T
        self.book = RangePartitionBook.from_sizes(sizes.sum(axis=1))
        self._starts = dict(zip(self.names, offsets_of(sizes.ravel())[:-1].reshape(sizes.shape).T, strict=True))

    @cached_property
    def types(self) -> np.ndarray:
        """Each node's type, as a position in `names`."""
        dtype, books = np.min_scalar_type(len(self.names)), enumerate(self._books.items())
        return self.joined({name: np.full(book.total, number, dtype) for number, (name, book) in books})

    def numbers(self, name: str, nodes: np.ndarray) -> np.ndarray:
        """The joint numbers of some nodes of one type."""
        if len(self.names) == 1:
            return nodes
        book = self._books[name]
        return nodes + (self._starts[name] - book.offsets[:-1])[book.owners(nodes) if len(book) > 1 else 0]

    def by_type(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """Undoes `numbers`. Each type's nodes keep their order."""
        if len(self.names) == 1:
            return {self.names[0]: numbers}
        own = self.joined({name: np.arange(book.total) for name, book in self._books.items()})[numbers]
        types = self.types[numbers]
        return {name: own[types == number] for number, name in enumerate(self.names)}

    def joined(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Takes a value for each node of each type, and returns them in the joint order."""
        if len(self.names) == 1:
            return only(values)
        books = self._books.items()
        return np.concatenate([values[name][book[part]] for part in range(len(self.book)) for name, book in books])

    def split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Undoes `joined`."""
        if len(self.names) == 1:
            return {self.names[0]: values}
        return {name: values[self.types == number] for number, name in enumerate(self.names)}

    def in_degrees(self) -> np.ndarray:
        degrees = {name: np.zeros(book.total, np.int64) for name, book in self._books.items()}
        for key, edges in self._data.edge_sets.items():
            degrees[key.target] += edges.in_degrees()
        return self.joined(degrees)

    def graph(self, path: Path | None = None) -> Graph:
        """The edges of all relations, whatever their times. The sources are written to `path`, if one is given."""
        if not self._data.is_typed:
            return self._data.graph
        indptr = offsets_of(self.in_degrees())
        shape, dtype, filled = (int(indptr[-1]),), index_dtype(self.book.total), indptr[:-1].copy()
        indices = np.empty(shape, dtype) if path is None else np.lib.format.open_memmap(path, "w+", dtype, shape)
        for key, edges in self._data.edge_sets.items():
            nodes = self.numbers(key.target, np.arange(edges.num_nodes))
            shifts = filled[nodes] - edges.indptr[:-1]
            for stored, sources, targets in edges.edge_chunks():
                indices[np.arange(stored.start, stored.stop) + shifts[targets]] = self.numbers(key.source, sources)
            filled[nodes] += edges.in_degrees()
        return Graph(indptr, indices if path is None else map_npy(path))
