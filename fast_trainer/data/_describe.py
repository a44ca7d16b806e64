"""The facts about a dataset that `info` and `import` print."""

from typing import Any

import numpy as np

from fast_trainer.data._arrays import row_chunks
from fast_trainer.data._dataset import Dataset, data_of, fingerprint_of
from fast_trainer.data._graph import Graph
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._labels import Labels
from fast_trainer.data._reader import AbsentPart
from fast_trainer.data._splits import STANDARD_SPLITS


def describe(dataset: Dataset) -> dict[str, Any]:
    """Requires a dataset whose values have been checked."""
    data = data_of(dataset)
    splits = dict.fromkeys(STANDARD_SPLITS, 0) | {name: len(ids) for name, ids in data.examples.splits.items()}
    return {
        "num_nodes": dataset.num_nodes,
        "num_edges": dataset.num_edges,
        "num_features": dataset.num_features,
        "feature_dtype": data.nodes.features and data.nodes.features.dtype,
        "num_subgraphs": data.num_examples if data.examples.kind == "subgraphs" else 0,
        "num_classes": dataset.num_classes,
        "task": dataset.task,
        "num_labelled": 0 if data.examples.labels is None else int(data.examples.labels.known().sum()),
        "class_counts": _class_counts(data.examples.labels),
        "splits": splits,
        **describe_parts(data),
        "weighted": data.graph.weights is not None,
        **_edge_facts(data.graph),
        "fingerprint": fingerprint_of(dataset),
    }


def describe_parts(data: GraphData) -> dict[str, Any]:
    return {"parts": _part_sizes(data), "absent_parts": _absent_parts(data), "edge_cut": _edge_cut(data)}


def _part_sizes(data: GraphData) -> list[dict[str, int]]:
    book = data.book
    training = np.bincount(data.parts_of(data.examples.splits.get("train", np.zeros(0, np.int64))), minlength=len(book))
    edges = np.diff(data.graph.indptr[list(book.offsets)])
    columns = zip(book.sizes, training.tolist(), edges.tolist(), strict=True)
    return [dict(zip(("nodes", "train", "edges"), sizes, strict=True)) for sizes in columns]


def _absent_parts(data: GraphData) -> list[int]:
    """Also checks the feature files that are there."""
    if (features := data.nodes.features) is None:
        return []
    absent = []
    for part in range(len(data.book)):
        try:
            features.part(part)
        except AbsentPart:
            absent.append(part)
    return absent


def _edge_cut(data: GraphData) -> float:
    graph, book, cut = data.graph, data.book, 0
    for part in range(len(book)) if len(book) > 1 else ():
        own = book[part]
        for _, sources in row_chunks(graph.indices[graph.indptr[own.start] : graph.indptr[own.stop]]):
            cut += int(np.count_nonzero((sources < own.start) | (sources >= own.stop)))
    return cut / max(1, graph.num_edges)


def _class_counts(labels: Labels | None) -> dict[str, int]:
    if labels is None or labels.task == "regression":
        return {}
    if labels.has_classes:
        counts = np.bincount(labels.values + 1, minlength=len(labels.names) + 1)[1:]
    else:
        counts = (labels.values == 1).sum(axis=0)
    return dict(zip(labels.names, counts.tolist(), strict=True))


def _edge_facts(graph: Graph) -> dict[str, int]:
    loops = repeats = 0
    is_source, unreached = np.zeros(graph.num_nodes, bool), graph.in_degrees() == 0
    any_unreached = unreached.any()
    for _, sources, targets in graph.edge_chunks():
        loops += int(np.count_nonzero(sources == targets))
        same_target = targets[1:] == targets[:-1]
        if (same_target & (sources[1:] < sources[:-1])).any():
            sources = np.sort((targets - targets[0]) * graph.num_nodes + sources) % graph.num_nodes
        repeats += int(np.count_nonzero(same_target & (sources[1:] == sources[:-1])))
        if any_unreached:
            is_source[sources] = True
    return {
        "num_loops": loops,
        "num_repeated_edges": repeats,
        "num_isolated_nodes": int(np.count_nonzero(unreached & ~is_source)),
        "num_nodes_without_in_edges": int(np.count_nonzero(unreached)),
    }
