"""Shrinks a graph by merging the clusters that label propagation finds."""

import numpy as np

from fast_trainer.data._arrays import offsets_of
from fast_trainer.partition._level import Level, add_links, compiled, fits, loads_by_label, move, propagate

_SWEEPS = 4


def clusters_of(level: Level, limits: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Returns each node's cluster, numbered from 0. No cluster of several nodes has loads above `limits`."""
    labels, held = np.arange(level.num_nodes, dtype=level.indices.dtype), level.loads.astype(np.float64)
    # Nodes of low degree choose first, so that hubs join clusters that have already formed.
    order = np.argsort(np.log2(np.diff(level.indptr) + 1).astype(np.uint8), kind="stable")
    for _ in range(_SWEEPS):
        if propagate(level, order, labels, held, limits, int(random.integers(2**31))) < level.num_nodes / 100:
            break
    sizes = np.bincount(labels, minlength=level.num_nodes)
    if np.count_nonzero(sizes) > level.num_nodes / 2:
        _group_loners(level, np.flatnonzero(sizes[labels] == 1), labels, held, limits)
    return np.unique(labels, return_inverse=True)[1].astype(labels.dtype)


@compiled
def _group_loners(level: Level, loners: np.ndarray, labels: np.ndarray, held: np.ndarray, limits: np.ndarray) -> None:
    """Merges nodes that are still alone: those without edges, and those that found the same cluster full."""
    links, linked = np.zeros(len(held) + 1, np.float32), np.empty(len(held) + 1, np.int64)
    waiting_for = np.full(len(held) + 1, -1)
    for node in loners:
        count, wanted = add_links(level, node, labels, links, linked, 0), len(held)
        for label in linked[:count]:
            wanted = label if links[label] > links[wanted] else wanted
        for label in linked[:count]:
            links[label] = 0
        if waiting_for[wanted] >= 0 and fits(held, waiting_for[wanted], level.loads, node, limits):
            move(held, labels, level.loads, node, waiting_for[wanted])
        else:
            waiting_for[wanted] = labels[node]


def contracted(level: Level, clusters: np.ndarray) -> Level:
    """Returns the coarser level that has one node for each cluster."""
    sizes = np.bincount(clusters)
    # These have room for every edge, but only the pages that are written take memory.
    indices, weights = np.empty(len(level.indices), clusters.dtype), np.empty(len(level.indices), np.float32)
    indptr = _merge_edges(level, clusters, np.argsort(clusters), offsets_of(sizes), indices, weights)
    loads = loads_by_label(level.loads, clusters, len(sizes)).astype(np.float32)
    return Level.of(indptr, indices[: indptr[-1]], weights[: indptr[-1]], loads)


@compiled
def _merge_edges(
    level: Level,
    clusters: np.ndarray,
    members: np.ndarray,
    starts: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    links, linked = np.zeros(len(starts), np.float32), np.empty(len(starts), np.int64)
    indptr, end = np.zeros(len(starts), np.int64), 0
    for cluster in range(len(starts) - 1):
        count = 0
        for node in members[starts[cluster] : starts[cluster + 1]]:
            count = add_links(level, node, clusters, links, linked, count)
        for other in linked[:count]:
            if other != cluster:
                indices[end], weights[end] = other, links[other]
                end += 1
            links[other] = 0
        indptr[cluster + 1] = end
    return indptr
