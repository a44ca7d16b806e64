"""A graph from an edge table, with a node table and files of features and labels if there are any."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from fast_trainer.core._errors import InputError
from fast_trainer.core._options import flag_name
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._texts import ABSENT, to_arrow
from fast_trainer.importers._column_values import first_values
from fast_trainer.importers._config import ImportConfig
from fast_trainer.importers._edge_table import EdgeTable
from fast_trainer.importers._feature_file import open_features
from fast_trainer.importers._id_columns import IdColumnFinder, better_id_column, rival_id_column
from fast_trainer.importers._ids import IdIndex, counted_ids
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._keyed_rows import KeyedRows
from fast_trainer.importers._label_file import LabelFile
from fast_trainer.importers._node_file import NodeFile
from fast_trainer.importers._node_table import NodeTable
from fast_trainer.importers._spellings import doubts_of_spelling
from fast_trainer.importers.tables._cells import looks_like_number

_NEEDS = {
    "id_column": ("nodes", "features", "labels"),
    "label_column": ("nodes", "labels"),
    "split_column": ("nodes",),
    "categorical_columns": ("nodes",),
    "ignore_columns": ("nodes",),
}


def _check_options(config: ImportConfig) -> None:
    for option, files in _NEEDS.items():
        if getattr(config, option) is not None and all(getattr(config, file) is None for file in files):
            raise InputError(f"{flag_name(option)} needs {' or '.join(map(flag_name, files))}.")


def read_tables(edges_path: Path, job: ImportJob) -> GraphData:
    data, index = read_indexed_tables(edges_path, job)
    ids = index.release()
    # Where a file lists all ids, another spelling in the edges has already been refused.
    if index.origin is None:
        job.warnings.extend(doubts_of_spelling(to_arrow(ids), "the ids"))
    return data.with_nodes(ids=ids)


def read_indexed_tables(edges_path: Path, job: ImportJob, index: IdIndex | None = None) -> tuple[GraphData, IdIndex]:
    """Reads the tables, and returns the id index too, for a caller with more ids to look up.

    A given `index` may already hold some ids.
    """
    config = job.config
    _check_options(config)
    nodes = NodeTable(Path(config.nodes), job) if config.nodes else None
    index = nodes.rows.index if nodes else IdIndex() if index is None else index
    finder = IdColumnFinder(index, config.id_column, job.warnings)
    if nodes is not None:
        _check_node_ids(nodes.rows, job)
        finder.node_table, finder.node_id_column = nodes.rows.table, nodes.rows.id_column
    feature_file = open_features(Path(config.features), job, finder) if config.features else None
    label_file = LabelFile(Path(config.labels), job, finder) if config.labels else None
    if config.id_column is not None and not (nodes or label_file or finder.is_wanted_found):
        raise InputError(f"--id-column needs a table, but {config.features} has no columns with names.")
    files = [file for file in (feature_file, label_file) if file is not None]

    # Files without ids come first: they fix the nodes, and must match them before any is added.
    for file in files:
        if file.keys is None:
            _place_rows(file, index, job, has_node_table=nodes is not None)
    num_listed = len(index)
    for file in files:
        file.join(index)

    num_joined = len(index)
    edges = EdgeTable(edges_path, index, job)
    edges.read()
    if (guess := index.guess) is not None and guess.lowest:
        job.warnings.append(
            f"the first row of {guess.file} was read as the id 0, but the lowest id in use is {guess.lowest}; "
            "give the first row's id with --first-id"
        )
    if index.origin is None and 0 < num_joined == edges.lowest_node:
        job.warnings.append(
            f"no edge of {edges_path} names any of the {num_joined:,} ids in the other files, "
            f"such as {index.text(0)}; check that they hold the same kind of id"
        )
    graph = edges.graph(index.sort_if_integers() if index.origin is None else None)

    data = GraphData.plain(graph)
    if nodes is not None:
        listed = np.arange(num_listed)
        data = GraphData.plain(
            graph,
            nodes.features(len(index)),
            nodes.labels and nodes.labels.spread(listed, listed, len(index)),
            nodes.splits,
            encodings=list(nodes.encodings.values()) or None,
        )
    if feature_file is not None:
        data = data.with_nodes(features=feature_file.features(index, num_listed))
    if label_file is not None:
        data = data.with_examples(labels=label_file.labels(index, num_listed))
    return data, index


def _check_node_ids(rows: KeyedRows, job: ImportJob) -> None:
    """Looks for signs that the node table's ids were misread."""
    table, index, config = rows.table, rows.index, job.config
    if len(index) == 1 and not table.has_header and config.node_header is None:
        values = first_values(table, range(len(table.names))).values()
        if not any(looks_like_number(cells.texts[0].as_py()) for cells in values):
            raise InputError(
                f"{table.path} has no rows below its header; if that line is a node, pass --no-node-header."
            )

    def better_column(ids: pa.Array) -> str | None:
        column = better_id_column(table, rows.id_column, ids)
        return None if column is None else table.label(column)

    index.better_column = better_column
    if config.id_column is None and (rival := rival_id_column(table, rows.id_column, index)) is not None:
        job.warnings.append(
            f"the ids of {table.path} were read from column {table.label(rows.id_column)}, but column "
            f"{table.label(rival)} has the same ids in another order; choose one with --id-column"
        )


def _place_rows(file: NodeFile, index: IdIndex, job: ImportJob, has_node_table: bool) -> None:
    """Decides which nodes the rows of a file without ids belong to."""
    first_id = job.config.first_id
    if index.origin is None:
        if (count := file.count_rows()) == 0:
            raise InputError(f"{file.path} has no rows.")
        index.add_row_numbers(count, first_id, str(file.path))
    elif has_node_table and first_id is not None:
        file.number_rows(first_id)
    elif has_node_table and (lowest := next((n for n in (0, 1) if str(n) in index), None)) is not None:
        nodes = index.find(counted_ids(lowest, len(index)))
        if (nodes != ABSENT).all() and (np.diff(nodes) != 1).any():
            job.warnings.append(
                f"the rows of {file.path} were joined in the order of {index.origin}, whose ids are not sorted; "
                f"if they are in the order of the ids, pass --first-id {lowest}"
            )
