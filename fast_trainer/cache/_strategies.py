"""The built-in strategies. Each gives a score for each node, and -inf to those not worth fetching."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fast_trainer.cache._context import CacheContext
from fast_trainer.sampling._access import access_probability, spread
from fast_trainer.sampling._keys import Purpose, random_key
from fast_trainer.sampling._queue import StepQueue

_SAMPLED_EPOCHS = 2


def where_positive(scores: np.ndarray) -> np.ndarray:
    return np.where(scores > 0, scores, -np.inf).astype(np.float32, copy=False)


def nothing(context: CacheContext) -> np.ndarray:
    return np.full(context.num_nodes, -np.inf, np.float32)


def degree(context: CacheContext) -> np.ndarray:
    """The out-degree, which is how many nodes can draw this one."""
    is_reachable = _walk(context, lambda visits: visits > 0) > 0
    return where_positive(spread(context._graph, np.ones(context.num_nodes)) * is_reachable)


def halo(context: CacheContext) -> np.ndarray:
    """The seeds' neighbours; first those next to the most seeds."""
    return where_positive(spread(context._graph, _seed_counts(context)))


def paths(context: CacheContext) -> np.ndarray:
    return where_positive(_walk(context, lambda visits: visits))


def random_walk(context: CacheContext) -> np.ndarray:
    degrees = np.maximum(context._graph.in_degrees(), 1)
    return where_positive(_walk(context, lambda visits: visits / degrees))


def sampled_counts(context: CacheContext) -> np.ndarray:
    """From epochs under another seed than the run's."""
    workload = dataclasses.replace(context._workload, seed=random_key(context.seed, Purpose.CACHE), replay=False)
    queue = StepQueue.of_samples(workload.contents, len(workload.fanouts), num_threads=1)
    counts = np.zeros(context.num_nodes, np.float32)
    for epoch in range(1 if workload.evaluation else _SAMPLED_EPOCHS):
        for prepared in queue.prepared(workload.steps(epoch)):
            counts[prepared.arrays.nodes()] += 1
    return where_positive(counts)


def vip(context: CacheContext) -> np.ndarray:
    return where_positive(access_probability(context._workload))


def _seed_counts(context: CacheContext) -> np.ndarray:
    return np.bincount(context.seeds, minlength=context.num_nodes)


def _walk(context: CacheContext, per_edge: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The visits of walks from the seeds, of up to one step for each hop that draws."""
    visits, total = _seed_counts(context), np.zeros(context.num_nodes, np.float32)
    for _ in filter(None, context.fanouts):
        visits = spread(context._graph, per_edge(visits))
        total += visits
    return total
