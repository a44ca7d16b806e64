"""Reads the tables of a schema. The ids, times and splits come first, because they decide what features may use."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._examples import Examples, NodeExamples
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import NodeSet
from fast_trainer.data._splits import checked_splits
from fast_trainer.data._time_order import in_time_order
from fast_trainer.data._times import Clock
from fast_trainer.importers._config import ImportConfig
from fast_trainer.importers._edge_table import EdgeTable
from fast_trainer.importers._feature_columns import FeatureColumns
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._like import Template
from fast_trainer.importers._node_table import TypedRoles
from fast_trainer.importers._time_column import TimeColumn, common_clock
from fast_trainer.importers.schemas._following import check_follows, check_types, labels_like, task_to_read
from fast_trainer.importers.schemas._node_type import NodeType
from fast_trainer.importers.schemas._relations import Links, Relation, relations_of
from fast_trainer.importers.schemas._schema import EdgeEntry, NodeEntry, Schema
from fast_trainer.importers.schemas._splitting import doubts_of_splits, last_training_time, nodes_listed_in, with_splits
from fast_trainer.importers.schemas._task_table import TaskTable


class SchemaImport:
    """Constructing this reads the ids and times of all tables. `data` does the rest."""

    def __init__(self, schema: Schema, job: ImportJob) -> None:
        self._schema, self._job = schema, job
        order = check_types(job.like, list(schema.nodes)) if job.like else list(schema.nodes)
        self._types = {name: self._node_type(name, schema.nodes[name]) for name in order}
        self._own = self._types[schema.examples.node_type]
        self._links = [self._edge_table(name, entry) for name, entry in schema.edges.items()]
        for name, nodes in self._types.items():
            with schema.blaming(f"nodes.{name}.keys"):
                nodes.read_keys(self._types)
            self._links += [
                Links(f"nodes.{name}.keys", key.name, nodes, key.parent, key.rows, nodes.job)
                for key in nodes.keys.values()
            ]
        self._example_job = self._job_for(schema.examples.config)
        with schema.blaming("examples"):
            path = schema.examples.task_table
            self._task_table = path and TaskTable(path, self._own, self._example_job)
        for name, nodes in self._types.items():
            with schema.blaming(f"nodes.{name}"):
                nodes.close()
        self._clock = self._read_times()

    def data(self) -> GraphData:
        schema, job, clock = self._schema, self._job, self._clock
        relations = relations_of(self._links, schema, job)
        with schema.blaming("examples"):
            examples = self._examples()
            last_time = last_training_time(examples, clock, self._example_job)
        job.warnings += doubts_of_splits(examples, self._own.times(clock), clock)
        visible = {name: _up_to(last_time, n.times(clock), len(n.index)) for name, n in self._types.items()}
        node_sets = {name: self._node_set(name, visible[name], examples) for name in self._types}
        for links in self._links:
            with schema.blaming(links.key):
                self._add_edge_features(links, relations, visible, last_time)
        counts = {name: nodes.count for name, nodes in node_sets.items()}
        data = GraphData(node_sets, {relation.key: relation.graph(counts) for relation in relations}, examples)
        if clock is not None:
            job.warnings += self._doubts_of_untimed_tables()
            data = in_time_order(data, clock, job.new_folder())
        if job.like is not None:
            check_follows(job.like, data)
        return data

    def _job_for(self, config: ImportConfig, template: Template | None = None) -> ImportJob:
        like = self._job.like
        return self._job.for_table(replace(config, task=task_to_read(like, config.task)) if like else config, template)

    def _node_type(self, name: str, entry: NodeEntry) -> NodeType:
        examples, like = self._schema.examples, self._job.like
        is_own, has_task_table = name == examples.node_type, examples.task_table is not None
        asked_at = examples.config.time_column if is_own and not has_task_table else None
        # With a time of its own, a column holds the label's past, and not the answer.
        may_hold_label = is_own and not (has_task_table and (entry.config.time_column or entry.time_from))
        roles = TypedRoles(list(entry.keys), asked_at, examples.config.label_column if may_hold_label else None)
        with self._schema.blaming(f"nodes.{name}"):
            return NodeType(name, entry, roles, self._job_for(entry.config, like.node_sets[name] if like else None))

    def _edge_table(self, name: str, entry: EdgeEntry) -> Links:
        source, target, job = self._types[entry.source], self._types[entry.target], self._job_for(entry.config)
        end_names = [[*nodes.inputs.id_names, f"{nodes.name}id", nodes.name] for nodes in (source, target)]
        are_distinct = set(end_names[0]).isdisjoint(end_names[1])
        end_names = end_names if are_distinct or source is target else [names[-2:] for names in end_names]
        with self._schema.blaming(f"edges.{name}"):
            if entry.config.undirected and entry.config.reverse is False and source is not target:
                raise InputError("--undirected between two types means a reverse relation, which --no-reverse forbids.")
            table = EdgeTable(entry.path, (source.index, target.index), job, () if source is target else end_names)
            table.read()
            if source is target and self._job.config.source_type is None and self._schema.path is None:
                table.warn_of_shared_ids()
        return Links(f"edges.{name}", name, source, target, table.rows, job, table)

    def _read_times(self) -> Clock | None:
        tables = [nodes.table for nodes in self._types.values() if nodes.table]
        columns: list[TimeColumn | None] = [column for table in tables for column in (table.time, table.asked_at)]
        columns += [links.table.time for links in self._links if links.table]
        columns.append(self._task_table.time if self._task_table else None)
        with self._schema.blaming("time_column"):
            clock = common_clock([column for column in columns if column], self._job)
        for name, nodes in self._types.items():
            with self._schema.blaming(f"nodes.{name}"):
                nodes.times(clock)
        for links in self._links if clock else ():
            with self._schema.blaming(links.key):
                if links.table is None:
                    links.times = links.source.times(clock)
                elif links.table.time is not None and clock is not None:
                    links.times = links.table.time.ticks(clock)
        return clock

    def _examples(self) -> Examples:
        own, job = self._own, self._example_job
        examples = self._task_table.examples(self._clock) if self._task_table else self._node_examples()
        count = examples.count(NodeSet(len(own.index)))
        if job.like is not None:
            examples = replace(examples, labels=labels_like(job.like, examples.labels, job))
        return with_splits(examples, count, self._clock, job)

    def _node_examples(self) -> Examples:
        own, table, clock = self._own, self._own.table, self._clock
        splits = table.splits if table else {}
        if files := self._schema.examples.split_files:
            listed = {name: nodes_listed_in(path, own) for name, path in files.items()}
            splits = checked_splits(listed, len(own.index), own.index.text)
        times = table.asked_at.ticks(clock) if table and table.asked_at and clock else own.times(clock)
        if times is not None and own.inputs.num_listed < len(own.index):
            # A node that the table does not list is asked last.
            listed_times = times[: own.inputs.num_listed]
            times = own.for_all_nodes(listed_times, int(listed_times.max()))
        return NodeExamples(node_set=own.name, labels=own.inputs.labels(), splits=splits, times=times)

    def _node_set(self, name: str, visible: np.ndarray, examples: Examples) -> NodeSet:
        counted = visible.copy()
        if isinstance(examples, NodeExamples) and name == examples.node_set:
            counted[examples.splits.get("test", [])] = False
        if not visible.any() and self._job.like is None:
            self._job.warnings.append(f"all nodes of the type {shown(name)} are later than the last training example")
        with self._schema.blaming(f"nodes.{name}"):
            return self._types[name].node_set(visible, counted)

    def _add_edge_features(
        self, links: Links, relations: list[Relation], visible_nodes: dict[str, np.ndarray], last_time: int | None
    ) -> None:
        if links.table is None:
            return
        table, job, like = links.table.table, links.job, self._job.like
        if like is not None:
            templates = (like.edge_sets[relation.key] for relation in relations if relation.links is links)
            job = replace(job, template=next(templates, Template(like.path, [], 0)))
        wanted = job.config.edge_feature_columns
        others = [] if job.in_schema or wanted or like else range(len(table.names))
        columns = FeatureColumns(table, [*links.table.taken, *others], job)
        visible = np.zeros(links.rows.num_rows if columns.choices else 0, bool)
        for edges in links.chunks() if columns.choices else ():
            visible[edges.rows] = (
                visible_nodes[links.source.name][edges.sources]
                & visible_nodes[links.target.name][edges.targets]
                & _up_to(last_time, None if links.times is None else links.times[edges.rows], len(edges.rows))
            )
        links.features = columns.encode(table.chunks, visible, visible)
        links.encodings = columns.encodings if links.features else {}
        job.notes.append("; ".join(filter(None, (links.table.description(), columns.roles({}, links.table.taken)))))
        columns.advise()
        if wanted and (unread := [c.position for c in columns.choices if c.position not in columns.encodings]):
            raise InputError(
                f"{table.path}: {table.labels(unread)} in --edge-feature-columns holds free text or nothing; "
                "name it in --text-columns or --categorical-columns too, or leave it out."
            )

    def _doubts_of_untimed_tables(self) -> Iterator[str]:
        """Names the columns that every example sees as they are now, since their table has no time."""
        cure = "if they were filled in or changed later, leave them out, or give the table a time"
        for nodes in self._types.values():
            if nodes.times(self._clock) is not None:
                continue
            if nodes.table and (columns := [*nodes.table.columns.encodings, *nodes.table.keys.values()]):
                names = ", ".join(map(nodes.table.table.label, columns))
                yield f"{nodes.table.table.path} has no time, so its columns {names} may leak the future; {cure}"
            if nodes.inputs.feature_file is not None:
                yield f"{nodes.inputs.feature_file.path} has no time, so its features may leak the future; {cure}"
        for links in self._links:
            if links.table is None or links.times is not None:
                continue
            exposed = ["its edges"] * all(end.times(self._clock) is None for end in (links.source, links.target))
            if links.encodings:
                exposed.append("its columns " + ", ".join(map(links.table.table.label, links.encodings)))
            if exposed:
                yield f"{links.table.table.path} has no time, so {' and '.join(exposed)} may leak the future; {cure}"


def _up_to(last_time: int | None, times: np.ndarray | None, count: int) -> np.ndarray:
    return np.ones(count, bool) if last_time is None or times is None else times <= last_time
