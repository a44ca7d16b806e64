from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fast_trainer.core._errors import InputError
from fast_trainer.data._arrays import NpyWriter, release_pages, row_chunks
from fast_trainer.data._graph import Graph
from fast_trainer.importers._ids import IdIndex, UnknownIds, id_cells
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.tables._cells import numbers_only
from fast_trainer.importers.tables._table import Chunk, Table, plain_name

_END_WORDS = (
    ("source", "target"),
    ("src", "dst"),
    ("src", "dest"),
    ("src", "tgt"),
    ("src", "trg"),
    ("source", "destination"),
    ("source", "dest"),
    ("origin", "destination"),
    ("from", "to"),
    ("sender", "receiver"),
    ("start", "end"),
    ("head", "tail"),
)
# "Start" and "end" often name times, so these words mark a header but do not choose the columns.
_AMBIGUOUS_WORDS = ("start", "head")
_SUFFIXES = ("", "id", "node", "nodeid")


def _named_ends(row: Sequence[str], words: Sequence[tuple[str, str]] = _END_WORDS) -> tuple[int, int] | None:
    names = list(map(plain_name, row))
    for source, target in words:
        for suffix in _SUFFIXES:
            if source + suffix in names and target + suffix in names:
                return names.index(source + suffix), names.index(target + suffix)
    return None


def _is_edge_header(row: Sequence[str]) -> bool:
    return _named_ends(row) is not None


class EdgeTable:
    """An edge table has a row for each edge.

    It is read in two steps, `read` and `graph`, since node numbers are final only once all ids are known.
    """

    def __init__(self, path: Path, index: IdIndex, job: ImportJob) -> None:
        config = job.config
        self._index, self._job = index, job
        self._table = table = job.open_table(
            path,
            (config.source_column, config.target_column, config.weight_column),
            _is_edge_header,
            header=config.edge_header,
            header_flag="edge-header",
            is_known_id=None if index.origin is None else index.__contains__,
            least_columns=2,
            holds="edges",
        )
        self._weight = table.columns(config.weight_column, "--weight-column")[:1]
        self._ends = _end_columns(table, config.source_column, config.target_column, self._weight)
        self._pairs = NpyWriter(job.scratch / "edge-pairs.npy", np.uint32, (2,))
        self._weights = NpyWriter(job.scratch / "edge-pair-weights.npy", np.float32) if self._weight else None

    def read(self) -> None:
        table, job = self._table, self._job
        unknown = UnknownIds(self._index, job.config.dangling, "edge(s)")
        for chunk in table.chunks([*self._ends, *self._weight]):
            self._add(chunk, unknown)
        roles = f"from {table.label(self._ends[0])} to {table.label(self._ends[1])}"
        roles += f", weighted by {table.label(self._weight[0])}" if self._weight else ""
        unused = [column for column in range(len(table.names)) if column not in (*self._ends, *self._weight)]
        roles += f"; unused: {table.labels(unused)}" if unused else ""
        job.notes.append(f"edges: {table.path} ({table.description()}): {roles}")
        unknown.finish(job.notes)

    def graph(self, renumbered: np.ndarray | None) -> Graph:
        weights = self._weights.finish() if self._weights else None
        sorter = self._job.edge_sorter(weighted=weights is not None)
        for start, pairs in row_chunks(self._pairs.finish()):
            sources, targets = (pairs if renumbered is None else renumbered[pairs]).T
            sorter.add(sources, targets, None if weights is None else weights[start : start + len(pairs)].copy())
            if weights is not None:
                release_pages(weights)
        return self._job.finish_graph(sorter, len(self._index))

    def _add(self, chunk: Chunk, unknown: UnknownIds) -> None:
        table = self._table
        ends = [id_cells(table, position, chunk.columns[i], chunk.lines) for i, position in enumerate(self._ends)]
        numbers, kept = unknown.resolve(ends, table.places(chunk))
        self._pairs.append(np.column_stack(numbers)[kept])
        if self._weights is not None:
            with np.errstate(over="ignore"):
                weights = numbers_only(table, self._weight[0], chunk.columns[2], chunk.lines).astype(np.float32)
            if (bad := ~np.isfinite(weights) & kept).any():
                place = table.place(chunk.lines[np.argmax(bad)], self._weight[0])
                raise InputError(f"{place}: the weight is empty or not finite; fill it, or delete the row.")
            self._weights.append(weights[kept])


def _end_columns(table: Table, source: str | None, target: str | None, taken: list[int]) -> tuple[int, int]:
    chosen = [
        None if wanted is None else table.column(wanted, flag)
        for wanted, flag in ((source, "--source-column"), (target, "--target-column"))
    ]
    certain = [words for words in _END_WORDS if words[0] not in _AMBIGUOUS_WORDS]
    named = _named_ends(table.names, certain) if table.has_header else None
    candidates = [column for column in named or range(len(table.names)) if column not in (*chosen, *taken)]
    if len(candidates) > chosen.count(None) and table.is_row_counter(candidates[0]):
        candidates.pop(0)
    if len(candidates) < chosen.count(None) or (chosen[0] == chosen[1] and source is not None):
        raise InputError(f"{table.path} needs a column for each end; check --source-column and --target-column.")
    first, second = (candidates.pop(0) if column is None else column for column in chosen)
    return first, second
