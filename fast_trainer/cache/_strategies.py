"""The built-in strategies. Each gives a score for each node, and -inf to those not worth fetching."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fast_trainer.cache._access import access_probability, spread
from fast_trainer.cache._context import GraphContext
from fast_trainer.data._sets import only
from fast_trainer.sampling._host_sampler import HostSampler
from fast_trainer.sampling._keys import Purpose, random_key

_SAMPLED_EPOCHS = 2


def where_positive(scores: np.ndarray) -> np.ndarray:
    return np.where(scores > 0, scores, -np.inf).astype(np.float32, copy=False)


def nothing(context: GraphContext) -> np.ndarray:
    return np.full(context.num_nodes, -np.inf, np.float32)


def degree(context: GraphContext) -> np.ndarray:
    """The out-degree, which is how many nodes can draw this one."""
    is_reachable = _walk(context, lambda visits: visits > 0) > 0
    return where_positive(spread(context._graph, np.ones(context.num_nodes)) * is_reachable)


def halo(context: GraphContext) -> np.ndarray:
    """The seeds' neighbours; first those next to the most seeds."""
    return where_positive(spread(context._graph, _seed_counts(context)))


def paths(context: GraphContext) -> np.ndarray:
    return where_positive(_walk(context, lambda visits: visits))


def random_walk(context: GraphContext) -> np.ndarray:
    degrees = np.maximum(context._graph.in_degrees(), 1)
    return where_positive(_walk(context, lambda visits: visits / degrees))


def sampled_counts(context: GraphContext) -> np.ndarray:
    """How many batches hold each node, in epochs under another seed than the run's."""
    sampling = dataclasses.replace(context._workload.sampling, replay=False)
    workload = dataclasses.replace(context._workload, seed=random_key(context.seed, Purpose.CACHE), sampling=sampling)
    sampler = HostSampler(workload.data, len(workload.fanouts))
    counts = np.zeros(context.num_nodes, np.float32)
    for epoch in range(1 if workload.evaluation else _SAMPLED_EPOCHS):
        for sample in sampler.samples(workload.steps(epoch)):
            counts[only(sample.nodes).numpy()] += 1
    return where_positive(counts)


def vip(context: GraphContext) -> np.ndarray:
    return where_positive(access_probability(context._workload))


def _seed_counts(context: GraphContext) -> np.ndarray:
    return np.bincount(context.seeds, minlength=context.num_nodes)


def _walk(context: GraphContext, per_edge: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The visits of walks from the seeds, of up to one step for each hop that draws."""
    visits, total = _seed_counts(context), np.zeros(context.num_nodes, np.float32)
    for _ in filter(None, context.fanouts):
        visits = spread(context._graph, per_edge(visits))
        total += visits
    return total
