"""The facts about a dataset that `info` and `import` print."""

from typing import Any

import numpy as np

from fast_trainer.data._arrays import row_chunks
from fast_trainer.data._contents import Contents
from fast_trainer.data._dataset import Dataset
from fast_trainer.data._format import AbsentPart
from fast_trainer.data._graph import Graph
from fast_trainer.data._labels import Labels
from fast_trainer.data._splits import STANDARD_SPLITS


def describe(dataset: Dataset) -> dict[str, Any]:
    dataset._check()
    contents = dataset._contents
    splits = dict.fromkeys(STANDARD_SPLITS, 0) | {name: len(ids) for name, ids in contents.splits.items()}
    return {
        "num_nodes": dataset.num_nodes,
        "num_edges": dataset.num_edges,
        "num_features": dataset.num_features,
        "feature_dtype": contents.features and contents.features.dtype,
        "num_subgraphs": 0 if contents.subgraphs is None else len(contents.subgraphs),
        "num_classes": dataset.num_classes,
        "task": dataset.task,
        "num_labelled": 0 if contents.labels is None else int(contents.labels.known().sum()),
        "class_counts": _class_counts(contents.labels),
        "splits": splits,
        **describe_parts(contents),
        "weighted": contents.graph.weights is not None,
        **_edge_facts(contents.graph),
        "fingerprint": dataset._fingerprint,
    }


def describe_parts(contents: Contents) -> dict[str, Any]:
    return {"parts": _part_sizes(contents), "absent_parts": _absent_parts(contents), "edge_cut": _edge_cut(contents)}


def _part_sizes(contents: Contents) -> list[dict[str, int]]:
    book = contents.book
    training = np.bincount(contents.parts_of(contents.splits.get("train", np.zeros(0, np.int64))), minlength=len(book))
    edges = np.diff(contents.graph.indptr[list(book.offsets)])
    columns = zip(book.sizes, training.tolist(), edges.tolist(), strict=True)
    return [dict(zip(("nodes", "train", "edges"), sizes, strict=True)) for sizes in columns]


def _absent_parts(contents: Contents) -> list[int]:
    """Also checks the feature files that are there."""
    absent = []
    for part in range(len(contents.book)) if contents.features else ():
        try:
            contents.model_inputs.part(part)
        except AbsentPart:
            absent.append(part)
    return absent


def _edge_cut(contents: Contents) -> float:
    graph, book, cut = contents.graph, contents.book, 0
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
    is_source = np.zeros(graph.num_nodes, bool)
    for _, sources, targets in graph.edge_chunks():
        loops += int(np.count_nonzero(sources == targets))
        pairs = np.sort((targets - targets[:1]) * graph.num_nodes + sources)
        repeats += int(np.count_nonzero(pairs[1:] == pairs[:-1]))
        is_source[sources] = True
    unreached = graph.in_degrees() == 0
    return {
        "num_loops": loops,
        "num_repeated_edges": repeats,
        "num_isolated_nodes": int(np.count_nonzero(unreached & ~is_source)),
        "num_nodes_without_in_edges": int(np.count_nonzero(unreached)),
    }
