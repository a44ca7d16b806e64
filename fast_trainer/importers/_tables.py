"""A graph from an edge table, with a node table and files of features and labels if there are any."""

from pathlib import Path

import numpy as np

from fast_trainer.core._errors import InputError
from fast_trainer.core._options import flag_name
from fast_trainer.data._graph_data import GraphData
from fast_trainer.importers._config import ImportConfig
from fast_trainer.importers._edge_table import EdgeTable
from fast_trainer.importers._feature_file import NodeFile, open_features
from fast_trainer.importers._ids import IdIndex
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._label_file import LabelFile
from fast_trainer.importers._node_table import NodeTable

_NEEDS = {
    "id_column": ("nodes", "labels"),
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
    return data.with_nodes(ids=index.release())


def read_indexed_tables(edges_path: Path, job: ImportJob, index: IdIndex | None = None) -> tuple[GraphData, IdIndex]:
    """Reads the tables, and returns the id index too, for a caller with more ids to look up.

    A given `index` may already hold some ids.
    """
    config = job.config
    _check_options(config)
    nodes = NodeTable(Path(config.nodes), job) if config.nodes else None
    feature_file = open_features(Path(config.features), job) if config.features else None
    label_file = LabelFile(Path(config.labels), job) if config.labels else None
    index = nodes.rows.index if nodes else IdIndex() if index is None else index

    # Files without ids come first: they fix the nodes, and must match them before any is added.
    files: dict[str | None, NodeFile | None] = {config.features: feature_file, config.labels: label_file}
    for name, file in files.items():
        if index.origin is None and file is not None and (count := file.count_rows()) is not None:
            index.add_row_numbers(count, f"the ids 0 to {count - 1} (the rows of {name})")
    num_listed = len(index)
    for file in files.values():
        if file is not None:
            file.join(index)

    edges = EdgeTable(edges_path, index, job)
    edges.read()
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
