"""A dataset from a user's arrays or PyG `Data`, checked in full and copied only where needed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fast_trainer.core._errors import InputError
from fast_trainer.core._options import one_of
from fast_trainer.data._arrays import as_numpy, first_outside, packed, whole_numbers
from fast_trainer.data._features import features_in_memory
from fast_trainer.data._graph import Graph
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._labels import TASKS, labels_from_array
from fast_trainer.data._splits import checked_splits, random_splits

_PYG_MASKS = ("train_mask", "val_mask", "valid_mask", "test_mask")


def graph_from_csr(indptr: Any, indices: Any, edge_weight: Any) -> Graph:
    sources = whole_numbers(indices, "indices")
    sources = packed(sources, np.int32 if sources.dtype == np.int32 else np.int64)
    offsets = packed(whole_numbers(indptr, "indptr"), np.int64)
    graph = Graph(offsets, sources, _weights(edge_weight, len(sources)), order="stored")
    graph.check()
    return graph


def graph_from_pyg(data: Any) -> Graph:
    if hasattr(data, "node_types"):
        raise InputError("Heterogeneous graphs are not supported; call data.to_homogeneous() first.")
    if getattr(data, "edge_index", None) is None:
        raise InputError(f"A PyG Data with an edge_index is needed, but this {type(data).__name__} has none.")
    edge_index, num_nodes = as_numpy(data.edge_index, "edge_index"), int(data.num_nodes)
    if edge_index.ndim != 2 or len(edge_index) != 2:
        raise InputError(f"edge_index must have shape (2, edges), but has shape {edge_index.shape}.")
    sources, targets = (whole_numbers(row, "edge_index") for row in edge_index)
    for ends in (sources, targets):
        if (bad := first_outside(ends, 0, num_nodes)) is not None:
            raise InputError(f"Edge {bad} of edge_index names node {ends[bad]}, but there are {num_nodes} nodes.")
    graph = Graph.from_edges(sources, targets, num_nodes, _weights(getattr(data, "edge_weight", None), len(sources)))
    graph.check()
    return graph


def splits_from_pyg(data: Any, column: int = 0) -> dict[str, np.ndarray] | None:
    """Masks with a column for each of several splits give the one in `column`."""
    splits = {}
    for name in _PYG_MASKS:
        if getattr(data, name, None) is not None:
            mask = as_numpy(getattr(data, name), name)
            if mask.ndim == 2 and column >= mask.shape[1]:
                raise InputError(f"{name} holds {mask.shape[1]} splits, counted from 0; there is no split {column}.")
            splits[name.removesuffix("_mask")] = as_mask(mask[:, column] if mask.ndim == 2 else mask, data.num_nodes)
    return splits or None


def as_mask(values: np.ndarray, count: int) -> np.ndarray:
    """Something called a mask may be stored as zeros and ones, which must not be read as ids."""
    return values.astype(bool) if values.shape == (count,) and np.isin(values, (0, 1)).all() else values


def data_from_arrays(graph: Graph, x: Any, y: Any, splits: Mapping[str, Any] | None, task: str | None) -> GraphData:
    count = graph.num_nodes
    if task is not None:
        one_of(*TASKS)("task", task)
    if splits is not None and not isinstance(splits, Mapping):
        raise InputError('splits must map names to ids or masks, such as {"train": ids}.')
    labels = None if y is None else labels_from_array(y, count, "y", task)
    if splits is not None:
        named = checked_splits(splits, count)
    else:
        named = {} if labels is None else random_splits(labels, count)
    return GraphData.plain(graph, None if x is None else features_in_memory(x, count), labels, named)


def _weights(edge_weight: Any, num_edges: int) -> np.ndarray | None:
    if edge_weight is None:
        return None
    weights = as_numpy(edge_weight, "edge_weight")
    if weights.dtype.kind not in "biuf" or weights.shape not in ((num_edges,), (num_edges, 1)):
        raise InputError(f"edge_weight must be {num_edges} numbers, but is {weights.dtype} {weights.shape}.")
    return packed(weights.reshape(-1), np.float32)
