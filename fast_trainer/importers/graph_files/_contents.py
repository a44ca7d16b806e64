"""What a graph file holds, as a table of edges and a table of nodes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fast_trainer.core._errors import InputError, shown
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.tables._table import MAX_COLUMNS, plain_name

MAX_CELLS = 200_000_000
MOST_UNLISTED_NODES = 10_000_000
_VALUE_NAMES = ("value", "values", "weight", "weights")

Attributes = Mapping[str, Any]


class Edge(NamedTuple):
    """An edge has the keys by which the file refers to its ends, and its attributes."""

    source: str
    target: str
    is_directed: bool
    attributes: Attributes


@dataclass
class Contents:
    """This is what a reader found in a graph file. The first column of `nodes` holds the ids."""

    edges: pa.Table
    nodes: pa.Table
    undirected: bool
    ids_are: str
    """This tells the user what the ids are, such as "the row numbers, from 1"."""
    categories: Sequence[str] = ()
    """These node columns hold codes, although they are numbers."""
    arrays: dict[str, tuple[Path, str]] = field(default_factory=dict)
    """For `features` and `labels`, this holds a `.npy` file with a row for each node, and its name in the file."""


def check_adjacency_shape(name: str, rows: int, columns: int, entries: int) -> None:
    if rows != columns:
        raise InputError(
            f"{name} is {rows:,} by {columns:,}, but an adjacency matrix must be square: here, row 1 and column 1 "
            "would be different nodes. Write the edges as a table, with different ids for rows and columns."
        )
    if rows > 2 * entries + MOST_UNLISTED_NODES:
        raise InputError(
            f"{name} claims {rows:,} nodes for {entries:,} entries; the limit is {MOST_UNLISTED_NODES:,} nodes "
            "without an edge. Correct its size, or write the edges as a table."
        )


def from_matrix(matrix: Any, has_values: bool, undirected: bool, job: ImportJob) -> Contents:
    """Returns the contents of a square COO matrix, in which an edge leads from its row to its column."""
    first = 1 if job.config.first_id is None else job.config.first_id
    edges = {"source": matrix.row.astype(np.int64) + first, "target": matrix.col.astype(np.int64) + first}
    if has_values:
        # The values have no name in the file, so they answer to any of the usual ones.
        wanted = plain_name(job.config.weight_column or "")
        edges[wanted if wanted in _VALUE_NAMES else "value"] = matrix.data.astype(np.float64)
    _chosen_id(["id"], job)
    nodes = pa.table({"id": np.arange(matrix.shape[0]) + first})
    return Contents(pa.table(edges), nodes, undirected, f"the row numbers, from {first}")


def from_records(
    path: Path, nodes: Sequence[tuple[str, Attributes]], edges: Sequence[Edge], job: ImportJob, name: str | None = None
) -> Contents:
    """Returns the contents of a file that lists its nodes, each with its key, and its edges.

    `name` is the attribute in which the format usually keeps the nodes' names.
    """
    keys = [key for key, _ in nodes]
    columns = _columns(path, [attributes for _, attributes in nodes], ("id",), job)
    id_attribute = _id_attribute(columns, len(keys), name, job)
    ids, ids_are = keys, "the nodes' ids in the file"
    if id_attribute is not None:
        ids, ids_are = columns.pop(id_attribute).to_pylist(), f"the attribute {shown(id_attribute)}"
        edges = _renamed(path, edges, keys, ids, ids_are)
        if (
            (job.config.nodes or job.config.labels or job.config.features)
            and ids != keys
            and not set(ids).isdisjoint(keys)
        ):
            job.warnings.append(f"other files are joined to {path} by {ids_are}, and not by its own numbers")

    undirected = not any(edge.is_directed for edge in edges)
    if not undirected and not job.config.undirected:
        one_way = (edge for edge in edges if not edge.is_directed and edge.source != edge.target)
        edges = [*edges, *(edge._replace(source=edge.target, target=edge.source) for edge in one_way)]
    ends = {"source": _texts(edge.source for edge in edges), "target": _texts(edge.target for edge in edges)}
    edge_table = pa.table(ends | _columns(path, [edge.attributes for edge in edges], tuple(ends), job))
    return Contents(edge_table, pa.table({"id": _texts(ids)} | columns), undirected, ids_are)


def _chosen_id(names: list[str], job: ImportJob) -> str | None:
    """Returns the name that `--id-column` chooses. With `--nodes` or `--labels`, the option is about those files."""
    config = job.config
    if config.id_column is None or config.nodes is not None or config.labels is not None:
        return None
    for name in names:
        if plain_name(name) == plain_name(config.id_column):
            return name
    if config.features is not None:
        return None
    raise InputError(f"--id-column is {shown(config.id_column)}, but the nodes have only {shown(names)}.")


def _id_attribute(columns: dict[str, pa.Array], count: int, name: str | None, job: ImportJob) -> str | None:
    """Returns the attribute that `--id-column` names, or else `name` if it tells all nodes apart."""
    config = job.config
    if (chosen := _chosen_id(["id", *columns], job)) is not None:
        return None if chosen == "id" else chosen
    is_label = config.nodes is None and config.labels is None and plain_name(config.label_column or "") == name
    if name not in columns or is_label:
        return None
    return name if len({text.strip() for text in columns[name].to_pylist() if text} - {""}) == count else None


def _renamed(path: Path, edges: Sequence[Edge], keys: list[str], ids: list[str], ids_are: str) -> list[Edge]:
    if not len(keys) == len(set(keys)) == len(set(ids) - {None, ""}):
        raise InputError(f"{path}: every node needs an id of its own, and a value of its own in {ids_are}.")
    id_of = dict(zip(keys, ids, strict=True))
    try:
        return [edge._replace(source=id_of[edge.source], target=id_of[edge.target]) for edge in edges]
    except KeyError as error:
        raise InputError(f"{path} has an edge at {shown(error.args[0])}, but no such node; add it.") from None


def _texts(values: Iterable[Any]) -> pa.Array:
    return pa.array([None if value is None else str(value) for value in values], pa.large_string())


def _columns(path: Path, rows: Sequence[Attributes], taken: Sequence[str], job: ImportJob) -> dict[str, pa.Array]:
    """Returns a column of text for each attribute. One whose name is `taken` gets the suffix `_attribute`."""
    columns: dict[str, dict[int, Any]] = {}
    nested: set[str] = set()
    for row, attributes in enumerate(rows):
        for name, value in _cells(attributes, nested):
            columns.setdefault(name, {})[row] = value
    if len(columns) > MAX_COLUMNS or len(columns) * len(rows) > MAX_CELLS:
        raise InputError(
            f"{path} has {len(columns):,} attributes on {len(rows):,} nodes or edges; the limit is {MAX_COLUMNS:,} "
            f"attributes and {MAX_CELLS:,} cells. Save wide features as .npy, and pass them as --features."
        )
    if nested:
        job.notes.append(f"nested attributes in {path} are left out: {shown(sorted(nested))}")
    return {
        f"{name}_attribute" if plain_name(name) in taken else name: _texts(map(cells.get, range(len(rows))))
        for name, cells in columns.items()
    }


def _cells(attributes: Attributes, nested: set[str]) -> Iterator[tuple[str, Any]]:
    """Yields a cell for each attribute, and for each number of a vector. Adds the names of the rest to `nested`."""
    for name, value in attributes.items():
        if not isinstance(value, list | tuple | dict):
            yield name, value
        elif isinstance(value, dict) or any(isinstance(item, list | tuple | dict) for item in value):
            nested.add(name)
        elif any(isinstance(item, str) for item in value):
            yield name, ";".join(map(str, value))
        else:
            yield from ((f"{name}_{position}", item) for position, item in enumerate(value))
