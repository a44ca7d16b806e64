"""How likely a batch is to hold each node."""

import numpy as np

from fast_trainer.data._graph import Graph
from fast_trainer.sampling._workload import Workload


def spread(graph: Graph, values: np.ndarray) -> np.ndarray:
    """For each node u, the sum of values[v] over the edges by which some v can draw u."""
    totals = np.zeros(graph.num_nodes, np.float32)
    graph.native().spread(values.astype(np.float32, copy=False), totals)
    return totals


def access_probability(workload: Workload, seed_nodes: np.ndarray | None = None) -> np.ndarray:
    """The vertex inclusion probability of SALIENT++ (Kaler et al., 2023), which takes draws as independent."""
    graph = workload.data.graph
    seeds, counts = np.unique(workload.seed_nodes if seed_nodes is None else seed_nodes, return_counts=True)
    degrees = np.maximum(graph.in_degrees(), 1).astype(np.float32)
    # The logarithm of the chance to be absent keeps its precision where that chance is close to 1.
    log_absent = np.zeros(graph.num_nodes, np.float32)
    with np.errstate(divide="ignore"):
        log_absent[seeds] = counts * np.log1p(-workload.batch_share)
        for fanout in workload.fanouts:
            log_absent += spread(
                graph, np.log1p(_edge_chance(degrees, fanout, workload.sampling.replace) * np.expm1(log_absent))
            )
    return -np.expm1(log_absent)


def _edge_chance(degrees: np.ndarray, fanout: int, replace: bool) -> np.ndarray | float:
    if fanout <= 0:
        return float(fanout < 0)
    return -np.expm1(fanout * np.log1p(-1 / degrees)) if replace else np.minimum(1, fanout / degrees)
