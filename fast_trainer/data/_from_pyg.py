"""A dataset from PyG's `Data` or `HeteroData`, checked in full and copied only where needed."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._arrays import as_numpy, first_outside, whole_numbers
from fast_trainer.data._examples import NodeExamples
from fast_trainer.data._features import features_in_memory
from fast_trainer.data._from_memory import as_mask, edge_weights, examples_from_arrays
from fast_trainer.data._graph import Graph
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import PLAIN_EDGES, PLAIN_NODES, EdgeType, NodeSet
from fast_trainer.data._time_arrays import clock_for, ticks_of
from fast_trainer.data._time_order import in_time_order
from fast_trainer.data._times import NO_TIME

_MASKS = ("train_mask", "val_mask", "valid_mask", "test_mask")


class PygGraph:
    """A `Data` or a `HeteroData`, seen as one store of attributes for each node type and each relation."""

    def __init__(self, data: Any) -> None:
        self.is_hetero = hasattr(data, "node_types")
        self.nodes: dict[str, Any] = dict(data.node_items()) if self.is_hetero else {PLAIN_NODES: data}
        relations = data.edge_items() if self.is_hetero else [(PLAIN_EDGES, data)]
        # Merely reading `data[name]` leaves an empty store behind.
        self.edges = {EdgeType(*key): store for key, store in relations if not self.is_hetero or len(store)}
        self._ends = {key: self._edge_index(key) for key in self.edges}
        if not self.edges:
            raise InputError("A HeteroData with an edge_index is needed, but this one has none.")
        joined = [name for key in self.edges for name in (key.source, key.target)]
        self.nodes = {name: store for name, store in self.nodes.items() if not self.is_hetero or len(store)}
        self.nodes |= {name: None for name in joined if name not in self.nodes}
        self.counts = {name: self._count(name) for name in self.nodes}

    @contextlib.contextmanager
    def naming(self, key: str | EdgeType) -> Iterator[None]:
        """Adds the node type or the relation to an error about one of its attributes."""
        try:
            yield
        except InputError as error:
            if not self.is_hetero:
                raise
            raise InputError(f"data[{key if isinstance(key, str) else tuple(key)!r}]: {error}") from error

    def get(self, key: str | EdgeType, attribute: str | None) -> Any:
        store = self.nodes[key] if isinstance(key, str) else self.edges[key]
        return None if attribute is None else getattr(store, attribute, None)

    def graph(self, key: EdgeType) -> Graph:
        ends, counts = self._ends[key], (self.counts[key.source], self.counts[key.target])
        with self.naming(key):
            for nodes, count in zip(ends, counts, strict=True):
                if (bad := first_outside(nodes, 0, count)) is not None:
                    raise InputError(f"Edge {bad} of edge_index names node {nodes[bad]}, but there are {count} nodes.")
            weights = edge_weights(self.get(key, "edge_weight"), len(ends[0]))
            source_count = None if key.source == key.target else counts[0]
            graph = Graph.from_edges(*ends, counts[1], weights, source_count=source_count)
            graph.check()
        return graph

    def examples(self, task: str | None, split_number: int = 0, splits_at_random: bool = True) -> NodeExamples:
        """Masks with a column for each of several splits give the one in `split_number`."""
        name = self._examples_type()
        with self.naming(name):
            splits = dict(self._splits(name, split_number)) or (None if splits_at_random else {})
            return replace(examples_from_arrays(self.counts[name], self.get(name, "y"), splits, task), node_set=name)

    def times(self, attribute: str) -> dict[str | EdgeType, np.ndarray]:
        """The times of each node type and relation that has some, as the user stored them."""
        sizes: dict[Any, int] = {**self.counts, **{key: len(ends[0]) for key, ends in self._ends.items()}}
        if not self.is_hetero and self.get(PLAIN_NODES, attribute) is not None:
            count = len(np.atleast_1d(as_numpy(self.get(PLAIN_NODES, attribute), attribute)))
            fits_nodes, fits_edges = count == sizes[PLAIN_NODES], count == sizes[PLAIN_EDGES]
            # PyG also goes by the name where the length fits both.
            del sizes[PLAIN_NODES if fits_edges and (not fits_nodes or "edge" in attribute) else PLAIN_EDGES]
        found = {}
        for key, size in sizes.items():
            if (times := self.get(key, attribute)) is not None:
                with self.naming(key):
                    found[key] = _time_vector(as_numpy(times, attribute), size, attribute)
        if not found:
            raise InputError(f"time_attr is {shown(attribute)}, but no nodes or edges have such an attribute.")
        return found

    def _edge_index(self, key: EdgeType) -> tuple[np.ndarray, np.ndarray]:
        with self.naming(key):
            if self.get(key, "edge_index") is None:
                kind = type(self.edges[key]).__name__
                raise InputError(f"A PyG Data with an edge_index is needed, but this {kind} has none.")
            edge_index = as_numpy(self.get(key, "edge_index"), "edge_index")
            if edge_index.ndim != 2 or len(edge_index) != 2:
                raise InputError(f"edge_index must have shape (2, edges), but has shape {edge_index.shape}.")
            return whole_numbers(edge_index[0], "edge_index"), whole_numbers(edge_index[1], "edge_index")

    def _count(self, name: str) -> int:
        """Where PyG cannot tell, a type ends with the last node that an edge names."""
        if (count := self.get(name, "num_nodes")) is not None:
            return int(count)
        sides = (side for key, ends in self._ends.items() for side in zip((key.source, key.target), ends, strict=True))
        return max((int(nodes.max()) + 1 for kind, nodes in sides if kind == name and len(nodes)), default=0)

    def _examples_type(self) -> str:
        """The type with labels and masks, or else with one of the two, or else the first."""
        labelled = [name for name in self.nodes if self.get(name, "y") is not None]
        masked = [name for name in self.nodes if any(self.get(name, mask) is not None for mask in _MASKS)]
        names = [name for name in labelled if name in masked] or labelled or masked or list(self.nodes)[:1]
        if len(names) > 1:
            raise InputError(
                f"The node types {' and '.join(map(shown, names))} each have labels or masks, but a dataset has one "
                "task; delete y and the masks from all but one."
            )
        return names[0]

    def _splits(self, name: str, column: int) -> Iterator[tuple[str, np.ndarray]]:
        for attribute in _MASKS:
            if self.get(name, attribute) is not None:
                mask = as_numpy(self.get(name, attribute), attribute)
                if mask.ndim == 2 and column >= mask.shape[1]:
                    raise InputError(
                        f"{attribute} holds {mask.shape[1]} splits, counted from 0; there is no split {column}."
                    )
                mask = mask[:, column] if mask.ndim == 2 else mask
                yield attribute.removesuffix("_mask"), as_mask(mask, self.counts[name])


def _time_vector(times: np.ndarray, count: int, name: str) -> np.ndarray:
    if times.dtype.kind not in "iufM" or times.shape not in ((count,), (count, 1)):
        raise InputError(f"{name} must be {count} numbers or dates, but is {times.dtype} {times.shape}.")
    return times.reshape(-1)


def data_from_pyg(data: Any, task: str | None, edge_attr: str | None, time_attr: str | None) -> GraphData:
    for option, value in (("edge_attr", edge_attr), ("time_attr", time_attr)):
        if value is not None and not isinstance(value, str):
            raise InputError(f'{option} must be the name of an attribute, such as "{option}", not its values.')
    source = PygGraph(data)
    if edge_attr is not None and all(source.get(key, edge_attr) is None for key in source.edges):
        raise InputError(f"edge_attr is {shown(edge_attr)}, but no edges have such an attribute.")
    edge_sets = {key: _edge_set(source, key, edge_attr) for key in source.edges}
    untimed = GraphData({name: _node_set(source, name) for name in source.nodes}, edge_sets, source.examples(task))
    return untimed if time_attr is None else _with_times(untimed, source.times(time_attr), time_attr)


def _node_set(source: PygGraph, name: str) -> NodeSet:
    count, x = source.counts[name], source.get(name, "x")
    with source.naming(name):
        return NodeSet(count, None if x is None else features_in_memory(x, count))


def _edge_set(source: PygGraph, key: EdgeType, edge_attr: str | None) -> Graph:
    graph, rows = source.graph(key), source.get(key, edge_attr)
    if edge_attr is None or rows is None:
        return graph
    with source.naming(key):
        if (shape := as_numpy(rows, edge_attr).shape)[:1] != (graph.num_edges,) or len(shape) > 2:
            raise InputError(f"{edge_attr} has shape {shape}, but needs a row for each of the {graph.num_edges} edges.")
        return replace(graph, features=features_in_memory(rows, graph.num_edges, edge_attr))


def _with_times(data: GraphData, times: dict[str | EdgeType, np.ndarray], name: str) -> GraphData:
    """A node is asked about at its own time, or at the latest time if it has none."""
    clock = clock_for(list(times.values()), name)
    ticks = {key: ticks_of(values, clock) for key, values in times.items()}
    node_sets = {key: replace(nodes, times=ticks.get(key)) for key, nodes in data.node_sets.items()}
    edge_sets = {
        key: replace(edges, times=ticks[key][edges.original_ids(slice(None))]) if key in ticks else edges
        for key, edges in data.edge_sets.items()
    }
    timed = in_time_order(GraphData(node_sets, edge_sets, data.examples), clock)
    asked = timed.nodes.times
    if asked is not None and timed.clock is not None and (asked == NO_TIME).any():
        asked = np.where(asked == NO_TIME, timed.clock.end, asked)
    return timed.with_examples(times=asked)
