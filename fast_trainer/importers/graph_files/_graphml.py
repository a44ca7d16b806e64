"""GraphML files, parsed by defusedxml and decoded by networkx.

No networkx graph is built, since it would lose nested nodes, edges that share an id, and the edges' order.
"""

import warnings
from pathlib import Path
from typing import Any

import defusedxml.ElementTree
from networkx.readwrite.graphml import GraphMLReader

from fast_trainer.core._errors import InputError
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.graph_files._contents import Attributes, Contents, Edge, from_records
from fast_trainer.importers.graph_files._source import blaming, open_bytes

_PREFIX = f"{{{GraphMLReader.NS_GRAPHML}}}"


def read_graphml(path: Path, size: int, job: ImportJob) -> Contents:
    with blaming(path, "GraphML"), warnings.catch_warnings(action="ignore"):
        root = _parsed(path)
        if (count := len(root.findall(f"{_PREFIX}graph"))) != 1:
            raise InputError(f"{path} holds {count} graphs, but a dataset is one graph; save each in its own file.")
        if root.find(f".//{_PREFIX}hyperedge") is not None:
            raise InputError(f"{path} has hyperedges, which are not supported; make each a node with plain edges.")
        reader = GraphMLReader()
        keys, defaults = reader.find_graphml_keys(root)
        # Values stay text, which the table importer reads. Only booleans have spellings of their own.
        keys = {key: entry if entry["type"] is bool else entry | {"type": str} for key, entry in keys.items()}
        node_defaults, edge_defaults = (
            {keys[key]["name"]: value for key, value in defaults.items() if keys[key]["for"] in (kind, "all", None)}
            for kind in ("node", "edge")
        )
        nodes: list[tuple[str, Attributes]] = [
            (node.get("id", ""), node_defaults | reader.decode_data_elements(keys, node))
            for node in root.iter(f"{_PREFIX}node")
        ]
        edges = [
            Edge(
                edge.get("source", ""),
                edge.get("target", ""),
                _is_directed(graph, edge),
                edge_defaults | reader.decode_data_elements(keys, edge),
            )
            for graph in root.iter(f"{_PREFIX}graph")
            for edge in graph.iterfind(f"{_PREFIX}edge")
        ]
    return from_records(path, nodes, edges, job)


def _parsed(path: Path) -> Any:
    try:
        with open_bytes(path) as file:
            root = defusedxml.ElementTree.parse(file).getroot()
    except defusedxml.DefusedXmlException as error:
        raise InputError(
            f"{path} declares XML entities, which are never expanded; write their text in place, and delete them."
        ) from error
    # Writers give the namespace in several ways, or not at all.
    own = root.tag.removesuffix("graphml")
    for element in root.iter():
        if element.tag.startswith(own) and "}" not in (name := element.tag.removeprefix(own)):
            element.tag = _PREFIX + name
        element.text = (element.text or "").strip() or None
    return root


def _is_directed(graph: Any, edge: Any) -> bool:
    if (stated := edge.get("directed")) is not None:
        return bool(GraphMLReader.convert_bool[stated.lower()])
    return bool(graph.get("edgedefault", "").lower() != "undirected")
