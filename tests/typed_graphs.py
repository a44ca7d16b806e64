"""Small seeded graphs with several node types, and optionally with times and edge features."""

import numpy as np
import torch
from torch_geometric.data import HeteroData

import fast_trainer as ft

NUM_CLASSES = 3
LAST_TIME = 19
FORWARD = [("author", "writes", "paper"), ("paper", "cites", "paper"), ("author", "works_at", "place")]


def hetero_data(seed=0, papers=60, *, times=None, edge_features=False) -> HeteroData:
    """Labelled papers with 6 features, authors with 4, and places with none. Edges favour their own class.

    `times` is "nodes" (papers and authors), "edges" (all but works_at) or "both"; the attribute is `time`.
    With `edge_features`, writes has an `edge_attr` of width 3 and cites one of width 2.
    All relations but cites have a reverse. There are loops, parallel edges, tied times and isolated nodes.
    """
    random, data = np.random.default_rng(seed), HeteroData()
    counts = {"author": papers * 3 // 4, "paper": papers, "place": max(NUM_CLASSES + 1, papers // 8)}
    for name, width in (("author", 4), ("paper", 6)):
        signal = np.eye(width)[np.arange(counts[name]) % NUM_CLASSES]
        data[name].x = torch.tensor(signal + 0.7 * random.standard_normal(signal.shape), dtype=torch.float32)
    data["place"].num_nodes = counts["place"]
    data["paper"].y = torch.arange(papers) % NUM_CLASSES
    draws = torch.from_numpy(random.permutation(papers) % 5)
    data["paper"].train_mask, data["paper"].val_mask, data["paper"].test_mask = draws < 3, draws == 3, draws == 4

    for (source, name, target), count, width in zip(FORWARD, (3 * papers, 4 * papers, papers), (3, 2, 0), strict=True):
        sources, targets = (random.integers(0, counts[end] - 1, count) for end in (source, target))
        alike = (targets - targets % NUM_CLASSES + sources % NUM_CLASSES) % (counts[target] - 1)
        edge_index = torch.from_numpy(np.stack([sources, np.where(random.random(count) < 0.8, alike, targets)]))
        edge_attr = torch.tensor(random.standard_normal((count, width)), dtype=torch.float32)
        time = torch.from_numpy(random.integers(0, LAST_TIME + 1, count))
        extras = {"edge_attr": edge_attr} if edge_features and width else {}
        extras |= {"time": time} if times in ("edges", "both") and width else {}
        data[source, name, target].update({"edge_index": edge_index, **extras})
        if source != target:
            data[target, f"rev_{name}", source].update({"edge_index": edge_index.flip(0), **extras})
    for name in ("author", "paper") if times in ("nodes", "both") else ():
        data[name].time = torch.from_numpy(random.integers(0, LAST_TIME + 1, counts[name]))
    return data


def typed_dataset(seed=0, papers=60, *, times=None, edge_features=False) -> ft.Dataset:
    """`hetero_data` as a dataset. The papers are the examples, and they have times if the nodes do."""
    data = hetero_data(seed, papers, times=times, edge_features=edge_features)
    return ft.Dataset.from_pyg(data, edge_attr="edge_attr" if edge_features else None, time_attr=times and "time")


def edge_index_of(edges):
    """A stored relation's edges, back in the user's order."""
    targets = np.repeat(np.arange(edges.num_nodes), np.diff(edges.indptr))
    return np.stack([edges.indices, targets])[:, np.argsort(edges.original_ids(slice(None)))]
