"""GML files, parsed by networkx."""

import re
from pathlib import Path
from typing import Any

import networkx

from fast_trainer.core._errors import InputError, shown
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.graph_files._contents import Contents, Edge, from_records
from fast_trainer.importers.graph_files._source import blaming, text_blocks

_MISREAD_TOKENS = re.compile(r'"[^"]*+"|#.*|(?<![\w.])[0-9]++(?=[eE][+-]?[0-9])')


def read_gml(path: Path, size: int, job: ImportJob) -> Contents:
    text = _MISREAD_TOKENS.sub(_respelled, "".join(text_blocks(path, job)))
    with blaming(path, "GML"):
        # As an attribute of an empty graph, the file comes back as it is written, with its parallel edges in order.
        document = networkx.parse_gml(f"graph [ file [ {text} ] ]".split("\n")).graph["file"]
        graphs = _listed(document, "graph")
        if len(graphs) != 1:
            raise InputError(f"{path} holds {len(graphs)} graphs, but a dataset is one graph; save each on its own.")
        directed = graphs[0].get("directed", 0)
        if directed not in (0, 1):
            raise InputError(f"{path} says `directed` is {shown(directed)}, but it must be 0 or 1.")
        nodes = [(_key(path, node, "id"), node) for node in _listed(graphs[0], "node")]
        edges = [
            Edge(_key(path, edge, "source"), _key(path, edge, "target"), bool(directed), edge)
            for edge in _listed(graphs[0], "edge")
        ]
    return from_records(path, nodes, edges, job, "label")


def _respelled(token: re.Match[str]) -> str:
    """Drops a comment, puts a string on one line, and writes `1e-5` as `1.0e-5`, which networkx would read as 1."""
    text = token[0]
    if text.startswith('"'):
        return text.replace("\n", " ") + "\n" * text.count("\n")
    return "" if text.startswith("#") else f"{text}.0"


def _listed(record: dict[str, Any], key: str) -> list[Any]:
    value = record.get(key, [])
    return value if isinstance(value, list) else [value]


def _key(path: Path, record: dict[str, Any], name: str) -> str:
    if not isinstance(record.get(name), int | float | str):
        raise InputError(f"{path}: the entry {shown(record)} must have one `{name}`; correct it.")
    return str(record.pop(name))
