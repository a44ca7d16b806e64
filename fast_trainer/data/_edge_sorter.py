"""Builds a graph from a stream of edges in bounded memory, by an external merge sort."""

import bisect
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fast_trainer.core._errors import InputError
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._arrays import NpyWriter, offsets_of, release_pages
from fast_trainer.data._graph import Graph, index_dtype

MAX_NODES = 2**32 - 1
_EDGES_IN_MEMORY = 1 << 24

_Edges = tuple[np.ndarray, np.ndarray | None]
"""Keys (target << 32 | source) and their weights."""


def check_node_count(num_nodes: int) -> None:
    if num_nodes > MAX_NODES:
        raise InputError(f"The graph has {num_nodes:,} nodes; the limit is {MAX_NODES:,}.")


def _sorted(pieces: list[_Edges]) -> _Edges:
    keys = np.concatenate([piece[0] for piece in pieces])
    weights = [piece[1] for piece in pieces if piece[1] is not None]
    pieces.clear()
    if not weights:
        keys.sort()
        return keys, None
    order = np.argsort(keys, kind="stable")
    return keys[order], np.concatenate(weights)[order]


class EdgeSorter:
    """Each node's in-neighbours come out in ascending order.

    With `undirected`, every edge also counts in reverse, and repeats become one
    edge with the sum of their weights. Otherwise all edges are kept as given.
    """

    def __init__(self, scratch: Path, undirected: bool, weighted: bool = False) -> None:
        self.num_merged = 0
        """Undirected edges that repeated another."""
        self._scratch, self._undirected = scratch, undirected
        self._keys = NpyWriter(scratch / "edge-runs.npy", np.uint64)
        self._weights = NpyWriter(scratch / "weight-runs.npy", np.float32) if weighted else None
        self._run_ends = [0]
        self._pending: list[_Edges] = []
        self._num_pending = 0

    def add(self, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Requires node numbers from 0 to MAX_NODES - 1."""
        self._add_directed(sources, targets, weights)
        if self._undirected:
            kept = sources != targets
            self._add_directed(targets[kept], sources[kept], None if weights is None else weights[kept])

    def finish(self, num_nodes: int) -> Graph:
        check_node_count(num_nodes)
        self._write_run()
        degrees = np.zeros(num_nodes, np.int64)
        indices = NpyWriter(self._scratch / "indices.npy", index_dtype(num_nodes))
        weights = self._weights and NpyWriter(self._scratch / "weights.npy", np.float32)
        with progress_bar("sorting edges", self._keys.num_rows, "edge") as bar:
            for edges in self._merged_runs():
                bar.update(len(edges[0]))
                keys, values = self._without_repeats(edges) if self._undirected else edges
                targets = (keys >> 32).view(np.int64)
                degrees[targets[0] : targets[-1] + 1] += np.bincount(targets - targets[0])
                indices.append(keys.astype(np.uint32))
                if weights is not None and values is not None:
                    weights.append(values)
        for name in ("edge-runs.npy", "weight-runs.npy"):
            (self._scratch / name).unlink(missing_ok=True)
        return Graph(offsets_of(degrees), indices.finish(), weights.finish() if weights else None)

    def _add_directed(self, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray | None) -> None:
        self._pending.append((targets.astype(np.uint64) << 32 | sources.astype(np.uint64), weights))
        self._num_pending += len(sources)
        if self._num_pending >= _EDGES_IN_MEMORY:
            self._write_run()

    def _write_run(self) -> None:
        if self._num_pending == 0:
            return
        keys, weights = _sorted(self._pending)
        self._keys.append(keys)
        if self._weights is not None and weights is not None:
            self._weights.append(weights)
        self._run_ends.append(self._keys.num_rows)
        self._num_pending = 0

    def _merged_runs(self) -> Iterator[_Edges]:
        """Sorted pieces, in order. Equal keys are never split between pieces."""
        keys, weights = self._keys.finish(), self._weights.finish() if self._weights else None
        starts, ends = self._run_ends[:-1], self._run_ends[1:]
        for limit in self._piece_limits(keys):
            pieces: list[_Edges] = []
            for run, (start, end) in enumerate(zip(starts, ends, strict=True)):
                stop = starts[run] = bisect.bisect_right(keys, limit, start, end)
                pieces.append((keys[start:stop], None if weights is None else weights[start:stop]))
            merged = _sorted(pieces)
            for mapped in (keys, weights):
                if mapped is not None:
                    release_pages(mapped)
            if len(merged[0]):
                yield merged

    def _piece_limits(self, keys: np.ndarray) -> list[np.uint64]:
        """Keys that cut all runs together into pieces of about _EDGES_IN_MEMORY."""
        stride = max(1, _EDGES_IN_MEMORY // 4096)
        samples = []
        for start in range(0, len(keys), _EDGES_IN_MEMORY):
            samples.append(keys[start : start + _EDGES_IN_MEMORY : stride].copy())
            release_pages(keys)
        if not samples:
            return []
        step = _EDGES_IN_MEMORY // stride
        return [*np.sort(np.concatenate(samples))[step::step], np.uint64(2**64 - 1)]

    def _without_repeats(self, edges: _Edges) -> _Edges:
        keys, weights = edges
        is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
        repeats = keys[~is_first]
        self.num_merged += int(np.count_nonzero(repeats >> 32 >= repeats & 0xFFFFFFFF))
        return keys[is_first], None if weights is None else np.add.reduceat(weights, np.flatnonzero(is_first))
