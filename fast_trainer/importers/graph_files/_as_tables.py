"""Imports a graph file by handing its edges and nodes to the table importer, as Parquet files."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._texts import to_arrow
from fast_trainer.importers._config import ImportConfig
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._tables import read_tables
from fast_trainer.importers.graph_files._contents import Contents
from fast_trainer.importers.graph_files._formats import GraphFormat

_MATRICES = ("Matrix Market", "MATLAB")


def read_graph_file(path: Path, form: GraphFormat, job: ImportJob) -> GraphData:
    config, contents = job.config, form.read(path, job)
    if len(contents.nodes) == 0:
        raise InputError(f"{path} has no nodes.")
    edges, nodes = job.scratch / "graph-edges.parquet", job.scratch / "graph-nodes.parquet"
    options = _options(contents, config)
    ids_are = f"the ids in {path} are {contents.ids_are}"
    job.notes.append(ids_are + ("; its edges have no direction, so each counts both ways" * contents.undirected))
    if form.name in _MATRICES:
        options["sheet"] = None if form.name == "MATLAB" else config.sheet
        options["first_id"] = config.first_id if config.features or config.labels else None
        ids_are += " (if your other files count from 0, pass --first-id 0)" * (config.first_id is None)
    pyarrow.parquet.write_table(contents.edges, edges)
    if config.nodes is None:
        options["nodes"] = str(nodes)
        pyarrow.parquet.write_table(_node_table(contents, config), nodes)
    elif unused := contents.nodes.column_names[1:]:
        job.notes.append(f"--nodes takes the place of the node attributes in {path}: {shown(unused)}")

    wording: dict[str, str] = {}
    for staged, noun in ((edges, "edge"), (nodes, "node")):
        wording |= {f"{staged} (Parquet)": f"{path} ({form.name})", f"{staged}, row": f"{path}, {noun} number"}
        wording[str(staged)] = str(path)
    wording |= {str(staged): f"{path}: {name}" for staged, name in contents.arrays.values()}
    try:
        data = read_tables(edges, job.with_options(**options))
    except InputError as error:
        message = _reworded(str(error), wording)
        is_join = "--dangling" in message and (config.nodes or config.labels or config.features)
        raise InputError(f"Check the ids first: {ids_are}. {message}" if is_join else message) from error
    for messages in (job.notes, job.warnings):
        messages[:] = [_reworded(message, wording) for message in messages]
    if form.name in _MATRICES and config.first_id is None and pc.equal(_ids(data), "0").true_count:
        raise InputError(
            f"{path} counts its nodes from 1, but another file has the id 0; pass --first-id 0 if that file counts "
            "from 0, or --first-id 1 if 0 is one more node."
        )
    if config.nodes is not None:
        _check_all_listed(contents, data, ids_are, job)
    return data


def _options(contents: Contents, config: ImportConfig) -> dict[str, Any]:
    options: dict[str, Any] = {role: str(staged) for role, (staged, _) in contents.arrays.items()}
    options["undirected"] = config.undirected or contents.undirected
    if config.source_column is None and config.target_column is None:
        options |= {"source_column": "source", "target_column": "target"}
    if contents.categories:
        options["categorical_columns"] = ",".join(filter(None, (*contents.categories, config.categorical_columns)))
    return options


def _node_table(contents: Contents, config: ImportConfig) -> pa.Table:
    """Returns the nodes. Their ids take the name in `--id-column`, which may be about another file."""
    nodes, wanted = contents.nodes, config.id_column
    if wanted is None:
        return nodes
    others = [f"{name}_attribute" if name == wanted else name for name in nodes.column_names[1:]]
    return nodes.rename_columns([wanted, *others])


def _reworded(message: str, wording: dict[str, str]) -> str:
    for staged, users in wording.items():
        message = message.replace(staged, users)
    return message


def _ids(data: GraphData) -> pa.Array:
    assert data.nodes.ids is not None
    return to_arrow(data.nodes.ids)


def _check_all_listed(contents: Contents, data: GraphData, ids_are: str, job: ImportJob) -> None:
    """Reports the file's nodes that `--nodes` lacks. The table importer sees only those that have an edge."""
    ids = pc.utf8_trim_whitespace(contents.nodes.column(0).cast(pa.large_string()))
    absent = ids.filter(pc.invert(pc.is_in(ids, _ids(data))))
    if len(absent):
        problem = f"{job.config.nodes} lacks {len(absent):,} node(s), the first being {shown(absent[0].as_py())}"
        if job.config.dangling == "error":
            raise InputError(f"Check the ids first: {ids_are}. {problem}; add them, or pass --dangling drop.")
        job.warnings.append(f"{problem}, so they are left out; {ids_are}")
