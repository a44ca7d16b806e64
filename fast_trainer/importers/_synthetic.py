"""Seeded graphs with power-law degrees, communities, learnable labels and shuffled ids."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._arrays import rows_per_chunk
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._labels import class_labels, numbered
from fast_trainer.data._splits import random_splits
from fast_trainer.importers._job import ImportJob


@dataclass(frozen=True)
class Recipe:
    """A recipe holds the parameters of one synthetic graph."""

    num_nodes: int
    num_draws: int
    """The number of undirected edges to draw. A few are lost as loops and repeats."""
    num_features: int
    num_classes: int
    num_communities: int
    fractions: tuple[float, float, float]
    least_weight: float
    """This is added to every node's weight, which lifts the lowest degrees. The mean weight is 1 more than this."""
    inside: float = 0.9
    """The share of edges that are drawn within a community."""
    tail: float = 2.0
    """The share of nodes with a degree above d falls as d ** -tail."""


RECIPES = {
    "tiny": Recipe(2_000, 11_250, 32, 4, 8, (0.6, 0.2, 0.2), 0.4),
    "arxiv": Recipe(170_000, 1_255_000, 128, 40, 80, (0.54, 0.18, 0.28), 0.3),
    "products": Recipe(2_400_000, 65_900_000, 100, 47, 376, (0.08, 0.02, 0.9), 0.05),
}
_OWN_COMMUNITY_CLASS = 0.9
_CLASS_SEPARATION = 2.0


def _generator(seed: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([seed, *purpose.encode()])


def _layout(recipe: Recipe, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Community c is the nodes members[starts[c]:starts[c + 1]]. Returns (members, starts)."""
    random = _generator(seed, "communities")
    shares = np.cumsum([0, *random.uniform(0.5, 1.5, recipe.num_communities)])
    starts = np.rint(shares / shares[-1] * recipe.num_nodes).astype(np.int64)
    return random.permutation(recipe.num_nodes), starts


def communities(recipe: Recipe, seed: int) -> np.ndarray:
    """Returns each node's community."""
    members, starts = _layout(recipe, seed)
    community = np.empty(recipe.num_nodes, np.int64)
    community[members] = np.repeat(np.arange(recipe.num_communities), np.diff(starts))
    return community


def _edges(recipe: Recipe, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the edges of a degree-corrected block model: both ends are drawn in proportion to a node's weight."""
    random = _generator(seed, "edges")
    members, starts = _layout(recipe, seed)
    weights = np.minimum(
        random.pareto(recipe.tail, recipe.num_nodes) + recipe.least_weight, np.sqrt(recipe.num_nodes) / 4
    )
    ends = np.rint(np.cumsum([0, *weights]) / weights.sum() * recipe.num_draws).astype(np.int64)
    stubs = np.repeat(members.astype(np.int32), np.diff(ends))
    for begin, end in zip(ends[starts[:-1]], ends[starts[1:]], strict=True):
        count = end - begin
        within, anywhere = random.integers(begin, end, count), random.integers(0, len(stubs), count)
        sources = stubs[begin:end]
        targets = stubs[np.where(random.random(count) < recipe.inside, within, anywhere)]
        yield sources[sources != targets], targets[sources != targets]


def _classes(recipe: Recipe, seed: int) -> np.ndarray:
    random = _generator(seed, "classes")
    usual = communities(recipe, seed) % recipe.num_classes
    other = random.integers(0, recipe.num_classes, recipe.num_nodes)
    return np.where(random.random(recipe.num_nodes) < _OWN_COMMUNITY_CLASS, usual, other)


def _features(recipe: Recipe, seed: int, classes: np.ndarray) -> Iterator[np.ndarray]:
    """Yields features that are a weak signal of the class in unit noise, so that a model gains from neighbours."""
    random = _generator(seed, "features")
    centres = random.standard_normal((recipe.num_classes, recipe.num_features), np.float32)
    centres *= _CLASS_SEPARATION / np.linalg.norm(centres, axis=1, keepdims=True)
    step = rows_per_chunk(4 * recipe.num_features)
    for start in range(0, recipe.num_nodes, step):
        rows = centres[classes[start : start + step]]
        yield rows + random.standard_normal(rows.shape, np.float32)


def read_synthetic(name: str, job: ImportJob) -> GraphData:
    if name not in RECIPES:
        raise InputError(f"There is no synthetic graph {shown(name)}; choose from {', '.join(RECIPES)}.")
    recipe, seed = RECIPES[name], job.config.seed
    sorter = job.edge_sorter(undirected=True)
    with progress_bar("drawing edges", recipe.num_draws, "edge") as bar:
        for sources, targets in _edges(recipe, seed):
            sorter.add(sources, targets)
            bar.update(len(sources))
    classes = _classes(recipe, seed)
    labels = class_labels(classes, numbered(recipe.num_classes), None)
    return GraphData.plain(
        sorter.finish(recipe.num_nodes),
        job.features.write(_features(recipe, seed, classes), lambda row, column: f"Row {row}"),
        labels,
        random_splits(labels, recipe.num_nodes, recipe.fractions, seed),
    )
