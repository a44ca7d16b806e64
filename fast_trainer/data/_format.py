"""The dataset folder: `dataset.json` and the arrays that it lists. See docs/formats.md."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.core._files import check_replaceable, read_versioned_json, staged_folder, write_json
from fast_trainer.core._machine import usable_memory
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._arrays import map_npy, mapped_file, packed, prefer_huge_pages, row_chunks, write_npy
from fast_trainer.data._examples import Examples, NodeExamples, SubgraphExamples
from fast_trainer.data._features import STORAGE, Features, is_basic
from fast_trainer.data._graph import Graph, index_dtype
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._labels import Labels
from fast_trainer.data._ragged import Ragged
from fast_trainer.data._sets import PLAIN_EDGES, PLAIN_NODES, EdgeSet, EdgeType, NodeSet

FORMAT_VERSION = 1
MANIFEST = "dataset.json"
_KNOWN_REQUIREMENTS = {"subgraphs", "parts", "encodings"}


class AbsentPart(InputError):
    """A part's feature file is not on this machine."""


def _storage(dtype: str) -> np.dtype:
    return STORAGE.get(dtype) or np.dtype(dtype)


@dataclass(frozen=True)
class _Stored:
    """An array, and the type that it has on disk."""

    values: np.ndarray
    dtype: str

    def chunks(self) -> Iterator[np.ndarray]:
        return (packed(chunk, _storage(self.dtype)) for _, chunk in row_chunks(self.values))


def _requirements(data: GraphData) -> dict[str, bool]:
    has_parts = any(nodes.parts is not None for nodes in data.node_sets.values())
    is_plain = all(is_basic(entry) for nodes in data.node_sets.values() for entry in nodes.encodings or ())
    return {"parts": has_parts, "subgraphs": isinstance(data.examples, SubgraphExamples), "encodings": not is_plain}


class _Layout:
    """The manifest of a dataset, and its arrays by name."""

    def __init__(self, data: GraphData) -> None:
        self.arrays: dict[str, _Stored] = {}
        self.manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "requires": [name for name, is_used in _requirements(data).items() if is_used],
            "node_sets": [self._node_set(name, nodes) for name, nodes in data.node_sets.items()],
            "edge_sets": [self._edge_set(key, edges) for key, edges in data.edge_sets.items()],
            "examples": self._examples(data.examples),
        }
        self.manifest["arrays"] = {
            name: {"path": f"{name}.npy", "dtype": stored.dtype, "shape": list(stored.values.shape)}
            for name, stored in self.arrays.items()
        }

    def fingerprint(self, progress: bool) -> str:
        digest = xxhash.xxh3_128(json.dumps(self.manifest, sort_keys=True).encode())
        total = sum(stored.values.size * _storage(stored.dtype).itemsize for stored in self.arrays.values())
        with progress_bar("fingerprinting", total, "B", disable=not progress) as bar:
            for stored in self.arrays.values():
                for chunk in stored.chunks():
                    digest.update(chunk.reshape(-1).view(np.uint8).data)
                    bar.update(chunk.nbytes)
        return digest.hexdigest()

    def _add(self, name: str, values: np.ndarray | None, dtype: str | None = None) -> str | None:
        if values is None:
            return None
        self.arrays[name] = _Stored(values, dtype or values.dtype.name)
        return name

    def _add_lists(self, name: str, lists: Ragged | None) -> dict[str, Any] | None:
        if lists is None:
            return None
        return {
            "offsets": self._add(f"{name}/offsets", lists.offsets),
            "values": self._add(f"{name}/values", lists.values),
        }

    def _node_set(self, name: str, nodes: NodeSet) -> dict[str, Any]:
        features = nodes.features
        return {
            "name": name,
            "count": nodes.count,
            "parts": list(nodes.book.offsets),
            "original_index": self._add("original_index", nodes.original_index),
            "features": features
            and [
                self._add(f"features/{part:05d}", features.part(part), features.dtype)
                for part in range(len(features.book))
            ],
            "feature_encodings": nodes.encodings,
            "ids": self._add_lists("ids", nodes.ids),
        }

    def _edge_set(self, key: EdgeType, edges: EdgeSet) -> dict[str, Any]:
        return {
            "name": key.name,
            "source": key.source,
            "target": key.target,
            "count": edges.num_edges,
            "indptr": self._add("indptr", edges.indptr),
            "indices": self._add("indices", edges.indices, index_dtype(edges.num_nodes).name),
            "weights": self._add("edge_weight", edges.weights),
        }

    def _examples(self, examples: Examples) -> dict[str, Any]:
        labels, subgraphs = examples.labels, examples if isinstance(examples, SubgraphExamples) else None
        return {
            "node_set": examples.node_set,
            "subgraph_members": subgraphs and self._add_lists("subgraph_members", subgraphs.members),
            "subgraph_ids": subgraphs and self._add_lists("subgraph_ids", subgraphs.own_ids),
            "task": labels and labels.task,
            "labels": labels and self._add("labels", labels.values),
            "class_names": labels and list(labels.names),
            # Numbered files, because a split's name is the user's text.
            "splits": {
                name: self._add(f"splits/{number:05d}", ids)
                for number, (name, ids) in enumerate(examples.splits.items())
            },
        }


def compute_fingerprint(data: GraphData) -> str:
    return _Layout(data).fingerprint(progress=False)


def _is_dataset(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / "indptr.npy").is_file()


def staged_dataset(path: Path, overwrite: bool) -> contextlib.AbstractContextManager[Path]:
    return staged_folder(path, partial(check_replaceable, overwrite=overwrite, kind="dataset", is_ours=_is_dataset))


def write_data(data: GraphData, folder: Path) -> None:
    """Fills a staged folder. An array that maps a scratch file inside it is moved, not copied."""
    layout = _Layout(data)
    for name, stored in layout.arrays.items():
        target, source = folder / f"{name}.npy", mapped_file(stored.values)
        movable = source is not None and source.is_relative_to(folder) and source.exists()
        if source is not None and movable and stored.values.dtype == _storage(stored.dtype):
            target.parent.mkdir(exist_ok=True)
            source.rename(target)
        else:
            write_npy(target, stored.chunks(), _storage(stored.dtype), stored.values.shape[1:])
    write_json(folder / MANIFEST, layout.manifest | {"fingerprint": layout.fingerprint(progress=True)})


class _Reader:
    """Maps the arrays that a manifest lists, and checks each against its entry."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self._folder, self._manifest = folder, manifest

    def read(self) -> GraphData:
        (nodes,), (edges,), examples = (self._manifest[key] for key in ("node_sets", "edge_sets", "examples"))
        weights = edges["weights"] and self._vector(edges["weights"], "float32")
        graph = Graph(self._vector(edges["indptr"], "int64"), self._vector(edges["indices"], "int32", "int64"), weights)
        book, original_index = RangePartitionBook(tuple(nodes["parts"])), nodes.get("original_index")
        if (nodes["count"], book.total, edges["count"]) != (graph.num_nodes, graph.num_nodes, graph.num_edges):
            raise InputError(f"Its arrays hold {graph.num_nodes} nodes and {graph.num_edges} edges, unlike {MANIFEST}.")
        node_set = NodeSet(
            graph.num_nodes,
            features=self._features(nodes["features"], book),
            ids=self._lists(nodes["ids"], "uint8"),
            encodings=nodes["feature_encodings"],
            parts=book if original_index or len(book) > 1 else None,
            original_index=original_index and self._vector(original_index, "int64"),
        )
        return GraphData({PLAIN_NODES: node_set}, {PLAIN_EDGES: graph}, self._examples(examples))

    def _examples(self, entry: dict[str, Any]) -> Examples:
        labels, members = self._labels(entry), self._lists(entry["subgraph_members"], "int64")
        splits = {name: self._vector(array, "int64") for name, array in entry["splits"].items()}
        if members is None:
            return NodeExamples(labels=labels, splits=splits)
        ids = self._lists(entry["subgraph_ids"], "uint8")
        return SubgraphExamples(labels=labels, splits=splits, members=members, own_ids=ids)

    def _array(self, name: str, dtypes: tuple[str, ...], dimensions: tuple[int, ...]) -> np.ndarray:
        entry = self._manifest["arrays"][name]
        relative = Path(entry["path"])
        if relative.is_absolute() or ".." in relative.parts:
            raise InputError(f"The path {shown(entry['path'])} leads out of the folder.")
        if entry["dtype"] not in dtypes or len(entry["shape"]) not in dimensions:
            raise InputError(f"{relative} cannot be {shown(entry['dtype'])} of shape {shown(entry['shape'])}.")
        array = map_npy(self._folder / relative)
        if array.dtype != _storage(entry["dtype"]) or list(array.shape) != entry["shape"]:
            raise InputError(
                f"{relative} holds {array.dtype} {list(array.shape)}, "
                f"but {MANIFEST} says {entry['dtype']} {entry['shape']}."
            )
        if not array.flags.c_contiguous:
            raise InputError(f"{relative} is in Fortran order.")
        if self._fits_in_memory:
            prefer_huge_pages(array)
        return array

    @cached_property
    def _fits_in_memory(self) -> bool:
        """Counts the files that are on this machine."""
        paths = (self._folder / entry["path"] for entry in self._manifest["arrays"].values())
        return sum(path.stat().st_size for path in paths if path.is_file()) < usable_memory() // 2

    def _vector(self, name: str, *dtypes: str) -> np.ndarray:
        return self._array(name, dtypes, (1,))

    def _lists(self, entry: dict[str, str] | None, dtype: str) -> Ragged | None:
        if entry is None:
            return None
        return Ragged(self._vector(entry["offsets"], "int64"), self._vector(entry["values"], dtype))

    def _features(self, names: list[str] | None, book: RangePartitionBook) -> Features | None:
        if names is None:
            return None
        entries = [self._manifest["arrays"][name] for name in names]
        dtype, width = entries[0]["dtype"], entries[0]["shape"][-1]
        described = [(entry["dtype"], entry["shape"]) for entry in entries]
        if dtype not in STORAGE or described != [(dtype, [size, width]) for size in book.sizes]:
            raise InputError(f"The features in {MANIFEST} are not floats of one type, with a row for each node.")
        if len(names) == 1:
            return Features.of(self._array(names[0], (dtype,), (2,)), dtype)
        return Features([cache(partial(self._part, name, dtype)) for name in names], book, int(width), dtype)

    def _part(self, name: str, dtype: str) -> np.ndarray:
        path = self._folder / self._manifest["arrays"][name]["path"]
        if not path.exists():
            raise AbsentPart(
                f"{path} is missing. A process needs the feature files of all the parts that it owns; "
                "copy it here, or start more ranks."
            )
        with blaming(self._folder):
            return self._array(name, (dtype,), (2,))

    def _labels(self, examples: dict[str, Any]) -> Labels | None:
        if examples["labels"] is None:
            return None
        values = self._array(examples["labels"], ("int64", "float32"), (1, 2))
        return Labels(values, examples["task"], tuple(map(str, examples["class_names"])))


@contextlib.contextmanager
def blaming(folder: Path | None) -> Iterator[None]:
    """Rewords a failed check as damage to the dataset in `folder`."""
    try:
        yield
    except InputError as error:
        if folder is None:
            raise
        raise InputError(f"The dataset {folder} is damaged. {error} Import or copy it again.") from error


def read_data(folder: Path) -> tuple[GraphData, str]:
    """Maps a dataset, in time that does not depend on its size. Also returns its fingerprint."""
    if not (folder / MANIFEST).is_file():
        problem = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}; make a dataset with `fast-trainer import SOURCE --out DATASET`.")
    manifest = read_versioned_json(folder / MANIFEST, FORMAT_VERSION)
    requires = manifest.get("requires", [])
    unknown = [str(r) for r in (requires if isinstance(requires, list) else [requires])]
    if unknown := [name for name in unknown if name not in _KNOWN_REQUIREMENTS]:
        raise InputError(f"{folder} requires {shown(unknown)}, which this version lacks; upgrade fast-trainer.")
    reader = _Reader(folder.absolute(), manifest)
    with blaming(folder):
        try:
            data, fingerprint = reader.read(), str(manifest["fingerprint"])
        except InputError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{MANIFEST} has a missing or wrong entry ({first_line(error)}).") from error
        data.check_shapes()
    return data, fingerprint
