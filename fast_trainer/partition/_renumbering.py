"""Writes a dataset's arrays in a new order of the nodes, in memory that grows with the nodes alone."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._arrays import (
    NpyWriter,
    concatenated_ranges,
    offsets_of,
    release_pages,
    row_chunks,
    rows_per_chunk,
    write_npy,
)
from fast_trainer.data._features import STORAGE, Features
from fast_trainer.data._graph import Graph, index_dtype
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._ragged import Ragged

_VALUES_PER_CHUNK = 1 << 22


def renumbered(data: GraphData, order: np.ndarray, book: RangePartitionBook, scratch: Path) -> GraphData:
    """Returns the dataset in a new node order, in which new node i is old node order[i]."""
    new_of = np.empty_like(order)
    new_of[order] = np.arange(len(order))
    nodes = data.nodes
    edge_sets = {key: _graph(edges, order, new_of, scratch) for key, edges in data.edge_sets.items()}
    return GraphData(data.node_sets, edge_sets, data.examples.renumbered(order, new_of)).with_nodes(
        features=nodes.features and _features(nodes.features, new_of, book, scratch),
        ids=None if nodes.ids is None else _lists(nodes.ids, order, scratch / "new-ids.npy"),
        parts=book,
        original_index=order if nodes.original_index is None else nodes.original_index[order],
    )


def _lists(lists: Ragged, order: np.ndarray, path: Path, translation: np.ndarray | None = None) -> Ragged:
    lengths = np.diff(lists.offsets)[order]
    offsets = offsets_of(lengths)
    writer = NpyWriter(path, (lists.values if translation is None else translation).dtype)
    stops = np.searchsorted(offsets, np.arange(0, offsets[-1], _VALUES_PER_CHUNK)[1:])
    with progress_bar("renumbering", len(order), "node") as bar:
        for start, stop in zip([0, *stops], [*stops, len(order)], strict=True):
            values = lists.values[concatenated_ranges(lists.offsets[order[start:stop]], lengths[start:stop])[0]]
            writer.append(values if translation is None else translation[values])
            bar.update(stop - start)
    release_pages(lists.values)
    return Ragged(offsets, writer.finish())


def _graph(graph: Graph, order: np.ndarray, new_of: np.ndarray, scratch: Path) -> Graph:
    translation = new_of.astype(index_dtype(graph.num_nodes))
    edges = _lists(Ragged(graph.indptr, graph.indices), order, scratch / "new-indices.npy", translation)

    def moved(values: np.ndarray | None, name: str) -> np.ndarray | None:
        return None if values is None else _lists(Ragged(graph.indptr, values), order, scratch / name).values

    positions = graph.order
    if isinstance(positions, str):
        starts, total = range(0, graph.num_edges, _VALUES_PER_CHUNK), graph.num_edges
        chunks = (np.arange(start, min(total, start + _VALUES_PER_CHUNK)) for start in starts)
        positions = write_npy(scratch / "old-order.npy", chunks, index_dtype(total))
    return Graph(
        edges.offsets, edges.values, moved(graph.weights, "new-weights.npy"), moved(positions, "new-order.npy")
    )


def _features(features: Features, new_of: np.ndarray, book: RangePartitionBook, scratch: Path) -> Features:
    """Reorders the feature rows without random reads.

    It deals the rows into a file for each block of new numbers, and then sorts each block.
    """
    block_rows, storage = rows_per_chunk(features.row_bytes), STORAGE[features.dtype]
    starts = [nodes[::block_rows] for nodes in book.ranges]
    blocks = RangePartitionBook((*(start for of_part in starts for start in of_part), book.total))
    record = np.dtype([("node", np.int64), ("row", storage, (features.width,))])

    def sorted_blocks(of_part: range) -> Iterator[np.ndarray]:
        for start in of_part:
            records = np.fromfile(path := scratch / f"block-{start}", record)
            path.unlink()
            yield records["row"][np.argsort(records["node"])]
            bar.update(len(records))

    with progress_bar("moving features", 2 * book.total, "row") as bar:
        for part in range(len(features.book)):
            for first, rows in row_chunks(features.part(part)):
                nodes = new_of[features.book[part]][first : first + len(rows)]
                ascending = np.argsort(nodes)
                cuts = np.searchsorted(nodes[ascending], blocks.offsets)
                for block in np.flatnonzero(np.diff(cuts)):
                    chosen = ascending[cuts[block] : cuts[block + 1]]
                    records = np.empty(len(chosen), record)
                    records["node"], records["row"] = nodes[chosen], rows[chosen]
                    with (scratch / f"block-{blocks.offsets[block]}").open("ab") as file:
                        file.write(records.data)
                bar.update(len(rows))
        parts = [
            write_npy(scratch / f"part-{part}.npy", sorted_blocks(of_part), storage, (features.width,))
            for part, of_part in enumerate(starts)
        ]
    return Features(parts, book, features.width, features.dtype)
