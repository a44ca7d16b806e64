"""The SubGNN and Elliptic2 folders: labelled sets of nodes in one large graph."""

import dataclasses
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fast_trainer.core._errors import InputError
from fast_trainer.data._arrays import offsets_of
from fast_trainer.data._examples import SubgraphExamples
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._ragged import Ragged
from fast_trainer.importers._ids import IdIndex, id_cells
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._keyed_rows import KeyedRows
from fast_trainer.importers._label_columns import CodedColumn, LabelColumns, splits_from_column
from fast_trainer.importers._tables import read_indexed_tables
from fast_trainer.importers._unknown_ids import UnknownIds
from fast_trainer.importers.tables._table import Chunk, Table


def is_subgnn_folder(folder: Path) -> bool:
    return _file(folder, "subgraphs.pth").is_file()


def is_elliptic2_folder(folder: Path) -> bool:
    return _file(folder, "background_edges.csv").is_file()


def _file(folder: Path, name: str) -> Path:
    packed = folder / f"{name}.gz"
    return packed if packed.is_file() and not (folder / name).exists() else folder / name


def _members(subgraphs: np.ndarray, nodes: np.ndarray, count: int) -> Ragged:
    """Returns each subgraph's distinct members, in ascending order."""
    pairs = np.unique(subgraphs << 32 | nodes)
    return Ragged(offsets_of(np.bincount(pairs >> 32, minlength=count)), pairs & 0xFFFFFFFF)


def read_subgnn(folder: Path, job: ImportJob) -> GraphData:
    table = job.open_table(_file(folder, "subgraphs.pth"), header=False, least_columns=3, delimiter="\t")
    chunks = list(table.chunks([0, 1, 2]))
    if not chunks:
        raise InputError(f"{table.path} has no rows.")
    lines = np.concatenate([chunk.lines for chunk in chunks])
    listed, written_labels, written_splits = (pa.concat_arrays([c.columns[i] for c in chunks]) for i in range(3))
    lists = pc.split_pattern(listed, "-")
    owners = pc.list_parent_indices(lists).to_numpy()
    member_ids = id_cells(table, 0, pc.utf8_trim_whitespace(lists.flatten()), lines[owners])

    # A member may have no edges, and is a node all the same.
    index = IdIndex()
    index.add(member_ids)
    graph_job = job.with_options(undirected=True, edge_header=None)
    data, index = read_indexed_tables(_file(folder, "edge_list.txt"), graph_job, index)

    has_lists = pc.match_substring_regex(written_labels, r".-.").true_count > 0
    config = dataclasses.replace(job.config, task=job.config.task or ("multilabel" if has_lists else None))
    labels, splits = LabelColumns(table, [1], config), CodedColumn(table, 2)
    labels.add(Chunk([written_labels], lines))
    splits.add(written_splits, lines)
    job.notes.append(f"subgraphs: {table.path}: members, label and split; a subgraph's id is its row, from 0")
    examples = SubgraphExamples(
        members=_members(owners, index.find(member_ids), len(lines)),
        labels=labels.finish(list_separator="-"),
        splits=splits_from_column(splits),
    )
    return data.with_examples(examples).with_nodes(ids=index.release())


def read_elliptic2(folder: Path, job: ImportJob) -> GraphData:
    components = job.open_table(_file(folder, "connected_components.csv"), ("ccLabel",), header=True, least_columns=2)
    label_column = components.column("ccLabel", "the label")
    rows = KeyedRows(components, _column(components, "ccid", taken=label_column))
    labels = LabelColumns(components, [label_column], job.config)
    for chunk in rows.first_pass([label_column]):
        labels.add(chunk)
    rows.check([label_column], job.warnings)

    membership = job.open_table(_file(folder, "nodes.csv"), header=True, least_columns=2)
    nodes = _file(folder, "background_nodes.csv")
    graph_job = job.with_options(
        nodes=str(nodes),
        id_column="0" if job.open_table(nodes, header=True).find("clid") is None else "clId",
        node_header=True,
        source_column="clId1",
        target_column="clId2",
    )
    data, index = read_indexed_tables(_file(folder, "background_edges.csv"), graph_job)
    members = _elliptic2_members(membership, index, rows.index, job)
    if (empty := np.flatnonzero(np.diff(members.offsets) == 0)).size:
        place = components.place(rows.lines[empty[0]])
        raise InputError(f"{place}: the subgraph {rows.index.text(empty[0])} has no member in {membership.path}.")
    job.notes.append(f"subgraphs: {components.path}, with the members in {membership.path}")
    examples = SubgraphExamples(members=members, own_ids=rows.index.release(), labels=labels.finish())
    return data.with_examples(examples).with_nodes(ids=index.release())


def _column(table: Table, name: str, taken: int | None) -> int:
    """Returns the column of that name, or else the first one that is free."""
    named = table.find(name)
    return int(taken == 0) if named is None else named


def _elliptic2_members(table: Table, nodes: IdIndex, subgraphs: IdIndex, job: ImportJob) -> Ragged:
    policy = "error" if job.config.dangling == "error" else "drop"
    resolvers = [UnknownIds(index, policy, "member row(s)", rules="--dangling drop") for index in (nodes, subgraphs)]
    pairs = [np.zeros((2, 0), np.int64)]
    node_column = _column(table, "clid", taken=table.find("ccid"))
    columns = [node_column, _column(table, "ccid", taken=node_column)]
    for chunk in table.chunks(columns):
        found = [
            unknown.resolve([id_cells(table, columns[i], chunk.columns[i], chunk.lines)], table.places(chunk))
            for i, unknown in enumerate(resolvers)
        ]
        pairs.append(np.stack([numbers for (numbers,), _ in found])[:, found[0][1] & found[1][1]])
    for unknown in resolvers:
        unknown.finish(job)
    members, owners = np.concatenate(pairs, axis=1)
    return _members(owners, members, len(subgraphs))
