"""A dataset from a user's arrays, checked in full and copied only where needed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fast_trainer.core._errors import InputError
from fast_trainer.core._options import one_of
from fast_trainer.data._arrays import as_numpy, packed, whole_numbers
from fast_trainer.data._examples import NodeExamples
from fast_trainer.data._features import features_in_memory
from fast_trainer.data._graph import Graph
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._labels import TASKS, labels_from_array
from fast_trainer.data._splits import checked_splits, random_splits


def graph_from_csr(indptr: Any, indices: Any, edge_weight: Any) -> Graph:
    sources = whole_numbers(indices, "indices")
    sources = packed(sources, np.int32 if sources.dtype == np.int32 else np.int64)
    offsets = packed(whole_numbers(indptr, "indptr"), np.int64)
    graph = Graph(offsets, sources, edge_weights(edge_weight, len(sources)), order="stored")
    graph.check()
    return graph


def as_mask(values: np.ndarray, count: int) -> np.ndarray:
    """Something called a mask may be stored as zeros and ones, which must not be read as ids."""
    return values.astype(bool) if values.shape == (count,) and np.isin(values, (0, 1)).all() else values


def data_from_arrays(graph: Graph, x: Any, y: Any, splits: Mapping[str, Any] | None, task: str | None) -> GraphData:
    examples = examples_from_arrays(graph.num_nodes, y, splits, task)
    features = None if x is None else features_in_memory(x, graph.num_nodes)
    return GraphData.plain(graph, features).with_examples(examples)


def examples_from_arrays(count: int, y: Any, splits: Mapping[str, Any] | None, task: str | None) -> NodeExamples:
    """Labels without `splits` get a random split."""
    if task is not None:
        one_of(*TASKS)("task", task)
    if splits is not None and not isinstance(splits, Mapping):
        raise InputError('splits must map names to ids or masks, such as {"train": ids}.')
    labels = None if y is None else labels_from_array(y, count, "y", task)
    if splits is not None:
        named = checked_splits(splits, count)
    else:
        named = {} if labels is None else random_splits(labels, count)
    return NodeExamples(labels=labels, splits=named)


def edge_weights(edge_weight: Any, num_edges: int) -> np.ndarray | None:
    if edge_weight is None:
        return None
    weights = as_numpy(edge_weight, "edge_weight")
    if weights.dtype.kind not in "biuf" or weights.shape not in ((num_edges,), (num_edges, 1)):
        raise InputError(f"edge_weight must be {num_edges} numbers, but is {weights.dtype} {weights.shape}.")
    return packed(weights.reshape(-1), np.float32)
