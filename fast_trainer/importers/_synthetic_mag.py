"""Seeded graphs with the node types and relations of ogbn-mag. All types share one set of communities."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fast_trainer.core._progress import progress_bar
from fast_trainer.data._examples import NodeExamples
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._labels import class_labels, numbered
from fast_trainer.data._sets import EdgeType, NodeSet
from fast_trainer.data._time_order import in_time_order
from fast_trainer.data._times import MILLION, Clock
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._synthetic_nodes import Population, classes_of, features_of, generator, layout
from fast_trainer.importers._typed_arrays import EdgeChunk, TypedArrays

_TYPES = ("author", "field_of_study", "institution", "paper")
_RELATIONS = (
    EdgeType("author", "affiliated_with", "institution"),
    EdgeType("author", "writes", "paper"),
    EdgeType("paper", "cites", "paper"),
    EdgeType("paper", "has_topic", "field_of_study"),
)
_YEARS = np.arange(2010, 2020)
_YEAR_SHARES = np.array([*[0.855 / 8] * 8, 0.088, 0.057])
"""The last two years are the validation and the test split, and are as large as ogbn-mag's."""
_INSIDE = 0.8
"""The share of edges that are drawn within a community."""
_TAIL, _LEAST_WEIGHT = 2.0, 0.3


@dataclass(frozen=True)
class _Size:
    """The counts follow `_TYPES` and `_RELATIONS`."""

    node_counts: tuple[int, ...]
    edge_counts: tuple[int, ...]
    num_features: int
    num_classes: int


_SIZES = {
    "mag": _Size((1_134_649, 59_965, 8_740, 736_389), (1_043_998, 7_145_660, 5_416_271, 7_505_078), 128, 349),
    "mag-tiny": _Size((1_500, 120, 40, 1_000), (1_400, 5_000, 4_000, 4_000), 32, 4),
}
MAG_NAMES = [name + suffix for name in _SIZES for suffix in ("", "-timed")]


class _Ends:
    """Draws nodes of one type, in proportion to weights that follow a power law."""

    def __init__(self, nodes: Population, seed: int, random: np.random.Generator) -> None:
        self._members, starts = layout(nodes, seed)
        weights = np.minimum(random.pareto(_TAIL, nodes.num_nodes) + _LEAST_WEIGHT, np.sqrt(nodes.num_nodes) / 4)
        self._sums, self._random = np.cumsum(np.append(0, weights)) / weights.sum(), random
        self.bounds = self._sums[starts]
        """Community c has the share of all weight from bounds[c] to bounds[c + 1]."""

    def draw(self, count: int, community: int, inside: float) -> np.ndarray:
        is_inside, points = self._random.random(count) < inside, self._random.random(count)
        low, high = self.bounds[community : community + 2]
        points = np.where(is_inside, low + points * (high - low), points)
        return self._members[np.searchsorted(self._sums[1:-1], points, "right")]


def _edges(sources: _Ends, targets: _Ends, count: int, years: np.ndarray | None) -> Iterator[EdgeChunk]:
    """Yields `count` edges, a community at a time. With `years`, both ends are papers and the later cites the other."""
    for community, wanted in enumerate(np.diff(np.rint(sources.bounds * count).astype(np.int64))):
        keys = np.zeros(0, np.int64)
        while (missing := wanted - len(keys)) > 0:
            heads, tails = sources.draw(missing, community, 1.0), targets.draw(missing, community, _INSIDE)
            if years is not None:
                pairs = np.where(years[heads] >= years[tails], (heads, tails), (tails, heads))
                heads, tails = pairs[:, heads != tails]
            keys = np.sort(np.append(keys, heads << 32 | tails))
            keys = keys[np.diff(keys, prepend=-1) > 0]
        yield keys >> 32, keys & 0xFFFFFFFF, None, None


def read_synthetic_mag(name: str, job: ImportJob) -> GraphData:
    """The timed form is the same graph, with the papers' years as times."""
    size, seed = _SIZES[name.removesuffix("-timed")], job.config.seed
    counts = dict(zip(_TYPES, size.node_counts, strict=True))
    nodes = {kind: Population(n, size.num_features, size.num_classes, size.num_classes) for kind, n in counts.items()}
    seeds = dict(zip(_TYPES, generator(seed, "types").integers(2**62, size=len(_TYPES)).tolist(), strict=True))
    years = generator(seed, "years").choice(_YEARS, counts["paper"], p=_YEAR_SHARES)

    arrays = TypedArrays(job, counts)
    with progress_bar("drawing edges", sum(size.edge_counts), "edge") as bar:
        for key, count in zip(_RELATIONS, size.edge_counts, strict=True):
            random = generator(seed, key.name)
            sources, targets = (_Ends(nodes[kind], seeds[kind], random) for kind in (key.source, key.target))
            arrays.add(key, _edges(sources, targets, count, years if key.source == key.target else None))
            bar.update(count)
    arrays.add_reverses()

    classes, node_sets = {kind: classes_of(nodes[kind], seeds[kind]) for kind in _TYPES}, {}
    for kind, count in counts.items():
        rows = features_of(nodes[kind], seeds[kind], classes[kind])
        node_sets[kind] = NodeSet(count, arrays.feature_writer(kind).write(rows, lambda row, column: f"Row {row}"))
    masks = {"train": years < _YEARS[-2], "valid": years == _YEARS[-2], "test": years == _YEARS[-1]}
    examples = NodeExamples(
        node_set="paper",
        labels=class_labels(classes["paper"], numbered(size.num_classes), None),
        splits={split: np.flatnonzero(mask) for split, mask in masks.items()},
    )
    data = GraphData(node_sets, arrays.edge_sets, examples)
    if not name.endswith("-timed"):
        return data
    times = years * MILLION
    return in_time_order(data.with_nodes(times=times).with_examples(times=times), Clock("number"), job.scratch)
