"""Builds a graph from a stream of edges in bounded memory, by an external merge sort."""

import bisect
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fast_trainer import _native
from fast_trainer.core._errors import InputError
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._arrays import NpyWriter, offsets_of, packed, release_pages
from fast_trainer.data._graph import Graph, index_dtype

MAX_NODES = 2**32 - 1
_EDGES_IN_MEMORY = 1 << 23
_RUN_FILES = {"edge-runs.npy": np.uint64, "position-runs.npy": np.int64, "weight-runs.npy": np.float32}


class _Edges(NamedTuple):
    """Some edges, with the position of each in the user's input."""

    keys: np.ndarray
    """target << 32 | source"""
    positions: np.ndarray
    weights: np.ndarray | None = None

    def take(self, chosen: np.ndarray | slice) -> "_Edges":
        return _Edges(*(column[chosen] for column in self if column is not None))


def check_node_count(num_nodes: int) -> None:
    if num_nodes > MAX_NODES:
        raise InputError(f"The graph has {num_nodes:,} nodes; the limit is {MAX_NODES:,}.")


def _keys(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    keys = targets.astype(np.uint64)
    keys <<= 32
    return np.bitwise_or(keys, sources, out=keys, dtype=np.uint64, casting="unsafe")


def _sorted(pieces: list[_Edges]) -> _Edges:
    """A stable sort of all the pieces together."""
    ends = offsets_of(np.array([len(piece.keys) for piece in pieces]))
    keys, carried = np.empty(ends[-1], np.uint64), np.empty(ends[-1], np.int64)
    weights = [piece.weights for piece in pieces if piece.weights is not None]
    if not weights:
        _native.sort_by_key([(piece.keys, piece.positions) for piece in pieces], keys, carried)
        return _Edges(keys, carried)
    _native.sort_by_key([(piece.keys, np.arange(*ends[i : i + 2])) for i, piece in enumerate(pieces)], keys, carried)
    positions = np.concatenate([piece.positions for piece in pieces])
    return _Edges(keys, positions[carried], np.concatenate(weights)[carried])


class KeptRows:
    """Remembers which rows of a table were dropped, to give the row of each edge that was kept."""

    def __init__(self, scratch: Path) -> None:
        self._num_kept = 0
        self._kept_before = NpyWriter(scratch / "dropped-rows.npy", np.int64)

    def append(self, kept: np.ndarray) -> None:
        """Takes a mask of the next rows."""
        dropped = np.flatnonzero(~kept)
        self._kept_before.append(self._num_kept + dropped - np.arange(len(dropped)))
        self._num_kept += len(kept) - len(dropped)

    def positions(self, start: int, count: int) -> np.ndarray:
        """The rows of `count` kept edges, from number `start` on."""
        numbers = np.arange(start, start + count)
        if self._kept_before.num_rows:
            numbers += np.searchsorted(self._kept_before.finish(), numbers, "right")
        return numbers


class EdgeSorter:
    """Each node's in-neighbours come out in ascending order.

    With `undirected`, every edge also counts in reverse, and repeats become one edge with
    the sum of their weights and the first of their positions. Otherwise all edges are kept as given.
    Edges with times or features are distinct events, so their callers turn `merges` off.
    """

    def __init__(self, scratch: Path, undirected: bool, weighted: bool = False, merges: bool = True) -> None:
        self.num_merged = 0
        """Undirected edges that repeated another."""
        self._scratch, self._undirected, self._weighted = scratch, undirected, weighted
        self._merges = undirected and merges
        self._runs = [NpyWriter(scratch / name, dtype) for name, dtype in _RUN_FILES.items()][: 2 + weighted]
        self._run_ends = [0]
        self._pending: list[_Edges] = []
        self._num_pending = self._num_positions = 0

    def add(
        self,
        sources: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray | None = None,
        positions: np.ndarray | None = None,
    ) -> None:
        """Requires node numbers from 0 to MAX_NODES - 1.

        `positions` are the edges' places in the user's input. By default they count on from the edges added before.
        """
        if positions is None:
            positions = np.arange(self._num_positions, self._num_positions + len(sources))
        positions = packed(positions, np.int64)
        self._num_positions = max(self._num_positions, int(positions.max(initial=-1)) + 1)
        self._add_directed(_Edges(_keys(sources, targets), positions, weights))
        if self._undirected:
            reverse, kept = _Edges(_keys(targets, sources), positions, weights), sources != targets
            self._add_directed(reverse if kept.all() else reverse.take(kept))

    def finish(self, num_nodes: int, source_count: int | None = None) -> Graph:
        """`source_count` is the size of the sources' node set, where that is not the targets'."""
        check_node_count(max(num_nodes, source_count or 0))
        degrees = np.zeros(num_nodes, np.int64)
        indices = NpyWriter(self._scratch / "indices.npy", index_dtype(source_count or num_nodes))
        positions = NpyWriter(self._scratch / "edge-order.npy", index_dtype(self._num_positions))
        weights = NpyWriter(self._scratch / "weights.npy", np.float32) if self._weighted else None
        with progress_bar("sorting edges", self._run_ends[-1] + self._num_pending, "edge") as bar:
            for edges in self._merged_runs():
                bar.update(len(edges.keys))
                edges = self._without_repeats(edges) if self._merges else edges
                first, last = (int(key) >> 32 for key in edges.keys[[0, -1]])
                starts = np.searchsorted(edges.keys, np.arange(first, last + 1, dtype=np.uint64) << 32)
                degrees[first : last + 1] += np.diff(starts, append=len(edges.keys))
                indices.append(edges.keys.astype(np.uint32))
                positions.append(edges.positions)
                if weights is not None and edges.weights is not None:
                    weights.append(edges.weights)
        for name in _RUN_FILES:
            (self._scratch / name).unlink(missing_ok=True)
        summed = weights.finish() if weights else None
        return Graph(offsets_of(degrees), indices.finish(), summed, positions.finish(), source_count)

    def _add_directed(self, edges: _Edges) -> None:
        if self._num_pending >= _EDGES_IN_MEMORY:
            self._write_run()
        self._pending.append(edges)
        self._num_pending += len(edges.keys)

    def _sorted_pending(self) -> _Edges:
        pending, self._pending, self._num_pending = self._pending, [], 0
        return _sorted(pending)

    def _write_run(self) -> None:
        for run, column in zip(self._runs, self._sorted_pending(), strict=False):
            assert column is not None
            run.append(column)
        self._run_ends.append(self._runs[0].num_rows)

    def _merged_runs(self) -> Iterator[_Edges]:
        """Sorted pieces, in order. Equal keys are never split between pieces."""
        if self._num_pending and len(self._run_ends) == 1:
            yield self._sorted_pending()
            return
        if self._num_pending:
            self._write_run()
        columns = [run.finish() for run in self._runs]
        starts, ends = self._run_ends[:-1], self._run_ends[1:]
        for limit in self._piece_limits(columns[0]):
            pieces = []
            for run, (start, end) in enumerate(zip(starts, ends, strict=True)):
                stop = starts[run] = bisect.bisect_right(columns[0], limit, start, end)
                pieces.append(_Edges(*columns).take(slice(start, stop)))
            merged = _sorted(pieces)
            for mapped in columns:
                release_pages(mapped)
            if len(merged.keys):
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
        keys, positions, weights = edges
        is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
        repeats = np.flatnonzero(~is_first)
        if len(repeats) == 0:
            return edges
        self.num_merged += int(np.count_nonzero(keys[repeats] >> 32 >= keys[repeats] & 0xFFFFFFFF))
        first_positions = positions[is_first]
        np.minimum.at(first_positions, repeats - np.arange(1, len(repeats) + 1), positions[repeats])
        sums = None if weights is None else np.add.reduceat(weights, np.flatnonzero(is_first))
        return _Edges(keys[is_first], first_positions, sums)
