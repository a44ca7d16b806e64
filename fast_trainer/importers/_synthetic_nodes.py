"""The nodes of a synthetic graph: their communities, classes and features."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fast_trainer.data._arrays import rows_per_chunk

_OWN_COMMUNITY_CLASS = 0.9
_CLASS_SEPARATION = 2.0


@dataclass(frozen=True)
class Population:
    """The nodes of one type."""

    num_nodes: int
    num_features: int
    num_classes: int
    num_communities: int


def generator(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([seed, *purpose.encode()])


def layout(nodes: Population, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Community c is the nodes members[starts[c]:starts[c + 1]]. Returns (members, starts)."""
    random = generator(seed, "communities")
    shares = np.cumsum([0, *random.uniform(0.5, 1.5, nodes.num_communities)])
    starts = np.rint(shares / shares[-1] * nodes.num_nodes).astype(np.int64)
    return random.permutation(nodes.num_nodes), starts


def communities(nodes: Population, seed: int) -> np.ndarray:
    """Returns each node's community."""
    members, starts = layout(nodes, seed)
    community = np.empty(nodes.num_nodes, np.int64)
    community[members] = np.repeat(np.arange(nodes.num_communities), np.diff(starts))
    return community


def classes_of(nodes: Population, seed: int) -> np.ndarray:
    random = generator(seed, "classes")
    usual = communities(nodes, seed) % nodes.num_classes
    other = random.integers(0, nodes.num_classes, nodes.num_nodes)
    return np.where(random.random(nodes.num_nodes) < _OWN_COMMUNITY_CLASS, usual, other)


def features_of(nodes: Population, seed: int, classes: np.ndarray) -> Iterator[np.ndarray]:
    """Yields features that are a weak signal of the class in unit noise, so that a model gains from neighbours."""
    random = generator(seed, "features")
    centres = random.standard_normal((nodes.num_classes, nodes.num_features), np.float32)
    centres *= _CLASS_SEPARATION / np.linalg.norm(centres, axis=1, keepdims=True)
    step = rows_per_chunk(4 * nodes.num_features)
    for start in range(0, nodes.num_nodes, step):
        rows = centres[classes[start : start + step]]
        yield rows + random.standard_normal(rows.shape, np.float32)
