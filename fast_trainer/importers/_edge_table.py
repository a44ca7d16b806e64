from pathlib import Path

import numpy as np

from fast_trainer.core._errors import InputError
from fast_trainer.data._arrays import NpyWriter, release_pages, row_chunks
from fast_trainer.data._edge_sorter import KeptRows
from fast_trainer.data._graph import Graph
from fast_trainer.importers._edge_ends import end_columns, is_edge_header, name_different_things
from fast_trainer.importers._ids import IdIndex, id_cells
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._unknown_ids import UnknownIds
from fast_trainer.importers.tables._cells import numbers_only
from fast_trainer.importers.tables._table import Chunk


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
            is_edge_header,
            header=config.edge_header,
            header_flag="edge-header",
            is_known_id=None if index.origin is None else index.__contains__,
            least_columns=2,
            holds="edges",
        )
        self._weight = table.columns(config.weight_column, "--weight-column")[:1]
        self._ends = end_columns(table, self._weight, job)
        self.lowest_node = len(index)
        """After `read`, no edge names a node that the index had before with a lower number than this."""
        self._pairs = NpyWriter(job.scratch / "edge-pairs.npy", np.uint32, (2,))
        self._rows = KeptRows(job.scratch)
        self._weights = NpyWriter(job.scratch / "edge-pair-weights.npy", np.float32) if self._weight else None

    def read(self) -> None:
        table, job = self._table, self._job
        unknown = UnknownIds(self._index, job.config.dangling, "edge(s)", other_cure=", and which columns are the ends")
        for chunk in table.chunks([*self._ends, *self._weight]):
            self._add(chunk, unknown)
        roles = f"from {table.label(self._ends[0])} to {table.label(self._ends[1])}"
        roles += f", weighted by {table.label(self._weight[0])}" if self._weight else ""
        unused = [column for column in range(len(table.names)) if column not in (*self._ends, *self._weight)]
        roles += f"; unused: {table.labels(unused)}" if unused else ""
        job.notes.append(f"edges: {table.path} ({table.description()}): {roles}")
        unknown.finish(job)

    def graph(self, renumbered: np.ndarray | None) -> Graph:
        weights = self._weights.finish() if self._weights else None
        sorter = self._job.edge_sorter(weighted=weights is not None)
        all_pairs = self._pairs.finish()
        if name_different_things(self._table, self._ends):
            self._warn_of_shared_ids(all_pairs)
        for start, pairs in row_chunks(all_pairs):
            sources, targets = (pairs if renumbered is None else renumbered[pairs]).T
            rows = self._rows.positions(start, len(pairs))
            sorter.add(sources, targets, None if weights is None else weights[start : start + len(pairs)].copy(), rows)
            if weights is not None:
                release_pages(weights)
        return self._job.finish_graph(sorter, len(self._index))

    def _warn_of_shared_ids(self, all_pairs: np.ndarray) -> None:
        table, is_end = self._table, np.zeros((2, len(self._index)), bool)
        for _, pairs in row_chunks(all_pairs):
            is_end[0, pairs[:, 0]] = is_end[1, pairs[:, 1]] = True
        if shared := np.count_nonzero(is_end.all(axis=0)):
            source, target = map(table.label, self._ends)
            self._job.warnings.append(
                f"{shared:,} id(s) of {table.path} are in both {source} and {target}, and each became one node; "
                "if these are different kinds of thing, name them with --source-type and --target-type"
            )

    def _add(self, chunk: Chunk, unknown: UnknownIds) -> None:
        table = self._table
        ends = [id_cells(table, position, chunk.columns[i], chunk.lines) for i, position in enumerate(self._ends)]
        numbers, kept = unknown.resolve(ends, table.places(chunk))
        pairs = np.column_stack(numbers)[kept]
        self.lowest_node = int(pairs.min(initial=self.lowest_node))
        self._pairs.append(pairs)
        self._rows.append(kept)
        if self._weights is not None:
            with np.errstate(over="ignore"):
                weights = numbers_only(table, self._weight[0], chunk.columns[2], chunk.lines).astype(np.float32)
            if (bad := ~np.isfinite(weights) & kept).any():
                place = table.place(chunk.lines[np.argmax(bad)], self._weight[0])
                raise InputError(f"{place}: the weight is empty or not finite; fill it, or delete the row.")
            self._weights.append(weights[kept])
