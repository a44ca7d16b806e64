"""A task table has a row for each example: a node, and optionally a time, a label and a split."""

from pathlib import Path

import numpy as np

from fast_trainer.core._errors import InputError
from fast_trainer.data._examples import RowExamples
from fast_trainer.data._times import Clock
from fast_trainer.importers._id_columns import id_column_of, label_named_columns, names_an_id
from fast_trainer.importers._ids import id_cells
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._label_columns import CodedColumn, LabelColumns, splits_from_column
from fast_trainer.importers._time_column import TimeColumn
from fast_trainer.importers._unknown_ids import UnknownIds
from fast_trainer.importers.schemas._node_type import NodeType
from fast_trainer.importers.tables._table import Chunk, plain_name


class TaskTable:
    """This reads a task table, and gives its examples once the nodes have their final numbers."""

    def __init__(self, path: Path, nodes: NodeType, job: ImportJob) -> None:
        config, self._nodes, self._job = job.config, nodes, job
        self.table = table = job.open_table(
            path,
            (config.id_column, config.time_column, config.label_column, config.split_column, *nodes.column_names),
            names_an_id,
            header=config.node_header,
            header_flag="node-header",
            holds="labels",
            sheet=config.sheet,
        )
        labels = table.columns(config.label_column, "--label-column") or label_named_columns(table)[:1]
        times = table.columns(config.time_column, "--time-column")[:1]
        split = table.column(config.split_column, "--split-column") if config.split_column else table.find("split")
        splits = [] if split is None else [split]
        taken = [*times, *splits, *labels]
        named = None if config.id_column else table.find(*map(plain_name, nodes.column_names))
        self._id_column = id_column_of(table, config.id_column, taken) if named is None else named
        if len({self._id_column, *taken}) <= len(taken):
            raise InputError(f"{path}: the id, time, label and split must be different columns.")
        others = [column for column in range(len(table.names)) if column not in (self._id_column, *taken)]
        if config.labels is not None and not labels and len(others) == 1:
            # A file that was given as labels has some.
            labels, others = others, []
        self.time = TimeColumn(table, times[0], job) if times else None
        self._split = None if split is None else CodedColumn(table, split)
        self._labels = LabelColumns(table, labels, config) if labels else None
        self.label_columns = labels
        self._numbers = self._read(labels)
        roles = {"id": [self._id_column], "time": times, "label": labels, "split": splits, "unused": others}
        if others and not labels:
            job.warnings.append(f"the examples have no labels; name their column in {path} with --label-column")
        listed = "; ".join(f"{role}: {table.labels(columns)}" for role, columns in roles.items() if columns)
        job.notes.append(f"examples: {path} ({table.description()}): {listed}")

    def _read(self, label_columns: list[int]) -> np.ndarray:
        table, index, numbers = self.table, self._nodes.index, []
        unknown, count_before = UnknownIds(index, self._job.config.dangling, "example(s)"), len(index)
        readers = [reader for reader in (self.time, self._split) if reader is not None]
        for chunk in table.chunks([self._id_column, *(reader.position for reader in readers), *label_columns]):
            ids = id_cells(table, self._id_column, chunk.columns[0], chunk.lines)
            (found,), is_kept = unknown.resolve([ids], table.places(chunk))
            if not is_kept.any():
                continue
            numbers.append(found[is_kept])
            kept = Chunk(chunk.columns[1:], chunk.lines).filter(is_kept)
            for reader, column in zip(readers, kept.columns, strict=False):
                reader.add(column, kept.lines)
            if self._labels is not None:
                self._labels.add(Chunk(kept.columns[len(readers) :], kept.lines))
        unknown.finish(self._job)
        if not numbers:
            raise InputError(f"{table.path} has no rows that name a node.")
        if index.origin is None and (added := len(index) - count_before):
            self._job.warnings.append(
                f"{added:,} id(s) of {table.path}, such as {index.text(count_before)}, are in no other table, "
                "so those nodes have no edges"
            )
        return np.concatenate(numbers)

    def examples(self, clock: Clock | None) -> RowExamples:
        renumbered, split = self._nodes.renumbered, self._split
        return RowExamples(
            node_set=self._nodes.name,
            nodes=self._numbers if renumbered is None else renumbered[self._numbers],
            labels=self._labels.finish() if self._labels else None,
            splits=splits_from_column(split) if split else {},
            times=self.time.ticks(clock) if self.time and clock else None,
        )
