"""The files that describe one set of nodes: a table, and files of features and labels."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from fast_trainer.core._errors import InputError
from fast_trainer.core._options import flag_name
from fast_trainer.data._labels import Labels
from fast_trainer.data._texts import ABSENT
from fast_trainer.importers._column_values import first_values
from fast_trainer.importers._config import ImportConfig
from fast_trainer.importers._feature_file import open_features
from fast_trainer.importers._id_columns import IdColumnFinder, better_id_column, rival_id_column
from fast_trainer.importers._ids import IdIndex, counted_ids
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._keyed_rows import KeyedRows
from fast_trainer.importers._label_file import LabelFile
from fast_trainer.importers._node_file import NodeFile
from fast_trainer.importers._node_table import NodeTable, TypedRoles
from fast_trainer.importers.tables._cells import looks_like_number

_NEEDS = {
    "id_column": ("nodes", "features", "labels"),
    "label_column": ("nodes", "labels"),
    "split_column": ("nodes",),
    "categorical_columns": ("nodes",),
    "ignore_columns": ("nodes",),
    "text_columns": ("nodes",),
}


def _check_options(config: ImportConfig) -> None:
    for option, files in _NEEDS.items():
        if getattr(config, option) is not None and all(getattr(config, file) is None for file in files):
            raise InputError(f"{flag_name(option)} needs {' or '.join(map(flag_name, files))}.")
    if config.text_model is not None and not (config.text_columns or config.like):
        raise InputError("--text-model needs --text-columns.")
    if config.binarize and config.features is None:
        raise InputError("--binarize needs --features.")
    if config.text_columns is not None and config.features is not None:
        raise InputError("--features takes the place of the table's columns, so it cannot go with --text-columns.")


class NodeInputs:
    """This reads the files that the job's options name, and joins their rows to one index of ids."""

    def __init__(self, job: ImportJob, index: IdIndex | None = None, typed: TypedRoles | None = None) -> None:
        """A given `index` may already hold some ids."""
        config, self._job = job.config, job
        _check_options(config)
        self.table = nodes = NodeTable(Path(config.nodes), job, typed) if config.nodes else None
        self.index = nodes.rows.index if nodes else IdIndex() if index is None else index
        finder = IdColumnFinder(self.index, config.id_column, job.warnings)
        if nodes is not None and nodes.rows.id_column is not None:
            _check_node_ids(nodes.rows, nodes.rows.id_column, job)
            finder.node_table, finder.node_id_column = nodes.table, nodes.rows.id_column
        self.feature_file = open_features(Path(config.features), job, finder) if config.features else None
        self.label_file = LabelFile(Path(config.labels), job, finder) if config.labels else None
        if config.id_column is not None and not (nodes or self.label_file or finder.is_wanted_found):
            raise InputError(f"--id-column needs a table, but {config.features} has no columns with names.")
        self.id_names = finder.names
        files = [file for file in (self.feature_file, self.label_file) if file is not None]

        # Files without ids come first: they fix the nodes, and must match them before any is added.
        for file in files:
            if file.keys is None:
                _place_rows(file, self.index, job, has_node_table=nodes is not None)
        self.num_listed = len(self.index)
        for file in files:
            file.join(self.index)

    def close(self) -> np.ndarray | None:
        """Fixes the nodes' numbers once all ids are known. Returns each node's new number, if any has changed."""
        if (guess := self.index.guess) is not None and guess.lowest:
            self._job.warnings.append(
                f"the first row of {guess.file} was read as the id 0, but the lowest id in use is {guess.lowest}; "
                "give the first row's id with --first-id"
            )
        return self.index.sort_if_integers() if self.index.origin is None else None

    def labels(self) -> Labels | None:
        if self.label_file is not None:
            return self.label_file.labels(self.index, self.num_listed)
        labels, listed = self.table and self.table.labels, np.arange(self.num_listed)
        return labels.spread(listed, listed, len(self.index)) if labels else None


def _check_node_ids(rows: KeyedRows, id_column: int, job: ImportJob) -> None:
    """Looks for signs that the node table's ids were misread."""
    table, index, config = rows.table, rows.index, job.config
    if len(index) == 1 and not table.has_header and config.node_header is None:
        values = first_values(table, range(len(table.names))).values()
        if not any(looks_like_number(cells.texts[0].as_py()) for cells in values):
            raise InputError(
                f"{table.path} has no rows below its header; if that line is a node, pass --no-node-header."
            )

    def better_column(ids: pa.Array) -> str | None:
        column = better_id_column(table, id_column, ids)
        return None if column is None else table.label(column)

    index.better_column = better_column
    if config.id_column is None and (rival := rival_id_column(table, id_column, index)) is not None:
        job.warnings.append(
            f"the ids of {table.path} were read from column {table.label(id_column)}, but column "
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
