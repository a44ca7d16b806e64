"""The traits of a graph that change a model's scores, so that `predict` can warn of a dataset imported another way."""

from typing import Any

import numpy as np

from fast_trainer.data._graph import Graph
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import only

_EDGES_TRIED = 1024


def traits_of(data: GraphData) -> dict[str, Any]:
    weighted = any(edges.weights is not None for edges in data.edge_sets.values())
    shares = {"/".join(key): _two_way_share(edges) for key, edges in data.edge_sets.items() if key.source == key.target}
    if data.is_typed:
        return {"two_way_share": None, "two_way_shares": shares, "weighted": weighted}
    return {"two_way_share": only(shares), "weighted": weighted}


def differences(trained: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """Returns a warning for each trait that differs."""
    found = []
    before, now = trained["two_way_share"], given["two_way_share"]
    if None not in (before, now) and (before == 1) != (now == 1):
        found.append(
            "the run was trained on an undirected graph, but this dataset is directed, which changes the scores; "
            "import it with --undirected"
            if before == 1
            else "the run was trained on a directed graph, but this dataset is undirected, which changes the scores; "
            "import it without --undirected"
        )
    for relation, before in trained.get("two_way_shares", {}).items():
        now = given.get("two_way_shares", {}).get(relation)
        if None not in (before, now) and (before == 1) != (now == 1):
            where = "the run's dataset" if before == 1 else "this dataset"
            found.append(f"the relation {relation} is undirected only in {where}, which changes the scores")
    if trained["weighted"] != given["weighted"]:
        then, here = ("with", "none") if trained["weighted"] else ("without", "them")
        found.append(
            f"the run was trained {then} edge weights, but this dataset has {here}, "
            "which changes the scores of a model that reads them"
        )
    return found


def _two_way_share(graph: Graph) -> float | None:
    """Returns the share of some evenly spaced edges that have a reverse, or None if there are only loops."""
    edges = np.linspace(0, graph.num_edges - 1, min(graph.num_edges, _EDGES_TRIED)).round().astype(np.int64)
    pairs = zip(
        graph.indices[edges].tolist(), (np.searchsorted(graph.indptr, edges, "right") - 1).tolist(), strict=True
    )
    indptr, indices = np.asarray(graph.indptr), np.asarray(graph.indices)
    found = [target in indices[indptr[source] : indptr[source + 1]] for source, target in pairs if source != target]
    return sum(found) / len(found) if found else None
