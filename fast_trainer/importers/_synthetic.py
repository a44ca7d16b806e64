"""Seeded graphs with power-law degrees, communities, learnable labels and shuffled ids."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._labels import class_labels, numbered
from fast_trainer.data._splits import random_splits
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._synthetic_mag import MAG_NAMES, read_synthetic_mag
from fast_trainer.importers._synthetic_nodes import Population, classes_of, features_of, generator, layout


@dataclass(frozen=True)
class Recipe(Population):
    """A recipe holds the parameters of one synthetic graph."""

    num_draws: int
    """The number of undirected edges to draw. A few are lost as loops and repeats."""
    fractions: tuple[float, float, float]
    least_weight: float
    """This is added to every node's weight, which lifts the lowest degrees. The mean weight is 1 more than this."""
    inside: float = 0.9
    """The share of edges that are drawn within a community."""
    tail: float = 2.0
    """The share of nodes with a degree above d falls as d ** -tail."""


RECIPES = {
    "tiny": Recipe(2_000, 32, 4, 8, 11_250, (0.6, 0.2, 0.2), 0.4),
    "arxiv": Recipe(170_000, 128, 40, 80, 1_255_000, (0.54, 0.18, 0.28), 0.3),
    "products": Recipe(2_400_000, 100, 47, 376, 65_900_000, (0.08, 0.02, 0.9), 0.05),
}


def _edges(recipe: Recipe, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the edges of a degree-corrected block model: both ends are drawn in proportion to a node's weight."""
    random = generator(seed, "edges")
    members, starts = layout(recipe, seed)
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


def read_synthetic(name: str, job: ImportJob) -> GraphData:
    if name in MAG_NAMES:
        return read_synthetic_mag(name, job)
    if name not in RECIPES:
        raise InputError(f"There is no synthetic graph {shown(name)}; choose from {', '.join([*RECIPES, *MAG_NAMES])}.")
    recipe, seed = RECIPES[name], job.config.seed
    sorter = job.edge_sorter(undirected=True)
    with progress_bar("drawing edges", recipe.num_draws, "edge") as bar:
        for sources, targets in _edges(recipe, seed):
            sorter.add(sources, targets)
            bar.update(len(sources))
    classes = classes_of(recipe, seed)
    labels = class_labels(classes, numbered(recipe.num_classes), None)
    return GraphData.plain(
        sorter.finish(recipe.num_nodes),
        job.features.write(features_of(recipe, seed, classes), lambda row, column: f"Row {row}"),
        labels,
        random_splits(labels, recipe.num_nodes, recipe.fractions, seed),
    )
