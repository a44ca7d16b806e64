"""From a strategy's name to the remote nodes in its order."""

import math

import numpy as np

from fast_trainer.cache._access import access_probability
from fast_trainer.cache._context import CacheContext, GraphContext
from fast_trainer.cache._names import STRATEGIES
from fast_trainer.cache._ownership import divided_sets, own_nodes, own_parts
from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._errors import InputError
from fast_trainer.data._arrays import as_numpy
from fast_trainer.sampling._workload import Workload


def capacity_of(cache_size: float, num_nodes: int, num_ranks: int) -> int:
    # 0.29 * 100 is just below 29.
    return math.floor(min(cache_size * num_nodes / num_ranks, num_nodes) * (1 + 1e-12))


def ranking_of(name: str, workload: Workload) -> np.ndarray:
    """The remote nodes that the strategy wants, best first, in the joint numbering of all types."""
    context, divided = GraphContext(workload), divided_sets(workload.data)
    ranking, is_divided = ranking_in(name, context), np.array([each in divided for each in context.type_names])
    return ranking if is_divided.all() else ranking[is_divided[context.node_type[ranking]]]


def ranking_in(name: str, context: CacheContext) -> np.ndarray:
    """The remote nodes that the strategy wants, best first."""
    scores = as_numpy(STRATEGIES.get(name)(context), f"The result of the cache {name}")
    if scores.dtype.kind not in "biuf" or scores.shape != (context.num_nodes,):
        raise InputError(
            f"The cache {name} gave {scores.dtype} of shape {scores.shape}, "
            f"but must give a score for each of the {context.num_nodes} nodes."
        )
    if np.isnan(scores).any():
        raise InputError(f"The cache {name} gave NaN for node {np.argmax(np.isnan(scores))}; -inf leaves a node out.")
    return remote_ranking(scores, context.local_nodes)


def remote_ranking(scores: np.ndarray, local_nodes: slice) -> np.ndarray:
    is_candidate = scores > -np.inf
    is_candidate[local_nodes] = False
    nodes = np.flatnonzero(is_candidate)
    return nodes[highest_first(scores[nodes])]


def hottest_local(workload: Workload, fraction: float) -> dict[str, np.ndarray]:
    """The share of this rank's nodes of each type that its batches need most, in ascending order."""
    if fraction in (0, 1):
        ranges = {name: own_nodes(workload, name) for name in workload.data.node_sets}
        return {name: np.arange(own.start, own.stop if fraction else own.start) for name, own in ranges.items()}
    if not workload.is_partitioned:
        heats = access_probability(workload).items()
        return {name: np.sort(highest_first(np.abs(heat))[: math.ceil(fraction * len(heat))]) for name, heat in heats}

    # `partition` has put the hottest first in each part.
    def first_of_each_part(name: str, book: RangePartitionBook) -> np.ndarray:
        parts = own_parts(workload, name)
        return np.concatenate([book.offsets[k] + np.arange(math.ceil(fraction * book.sizes[k])) for k in parts])

    return {name: first_of_each_part(name, nodes.book) for name, nodes in workload.data.node_sets.items()}


def highest_first(scores: np.ndarray) -> np.ndarray:
    """Positions; equal scores keep their order."""
    if scores.dtype != np.float32 or np.signbit(scores).any() or len(scores) > 2**32:
        return np.argsort(-scores.astype(np.float64), kind="stable")
    # Such floats order as their bits do, and a plain sort is several times as fast as a stable argsort.
    keys = (~scores.view(np.uint32)).astype(np.uint64) << 32 | np.arange(len(scores), dtype=np.uint64)
    keys.sort()
    return (keys & 0xFFFFFFFF).view(np.int64)
