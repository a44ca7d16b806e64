"""The dataset folder: `dataset.json` and the arrays that it lists. See docs/formats.md."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from fast_trainer.core._book import RangePartitionBook
from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.core._files import check_replaceable, is_partial, read_versioned_json, staged_folder, write_json
from fast_trainer.core._machine import usable_memory
from fast_trainer.core._progress import progress_bar
from fast_trainer.data._arrays import map_npy, mapped_file, packed, prefer_huge_pages, row_chunks, write_npy
from fast_trainer.data._checksums import check_files, checksum_of_written, manifest_checksum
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
_EDGE_ORDER = "edge_order"
_USUAL_FILES = re.compile(
    r"(indptr|indices|edge_weight|edge_order|original_index|labels|(features|splits)/\d{5}"
    r"|(ids|subgraph_ids|subgraph_members)/(offsets|values))\.npy"
)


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

    def entry(self, name: str) -> dict[str, Any]:
        return {"path": f"{name}.npy", "dtype": self.dtype, "shape": list(self.values.shape)}

    def write(self, target: Path, folder: Path) -> None:
        """An array that maps a scratch file inside `folder` is moved, not copied."""
        source = mapped_file(self.values)
        movable = source is not None and source.is_relative_to(folder) and source.exists()
        if source is not None and movable and self.values.dtype == _storage(self.dtype):
            target.parent.mkdir(exist_ok=True)
            source.rename(target)
        else:
            write_npy(target, self.chunks(), _storage(self.dtype), self.values.shape[1:])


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
        self.manifest["arrays"] = {name: stored.entry(name) for name, stored in self.arrays.items()}

    def start_fingerprint(self) -> xxhash.xxh3_128:
        """The hash of the manifest, to which the arrays are added in order."""
        return xxhash.xxh3_128(json.dumps(self.manifest, sort_keys=True).encode())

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
    layout = _Layout(data)
    digest = layout.start_fingerprint()
    for stored in layout.arrays.values():
        for chunk in stored.chunks():
            digest.update(chunk.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _is_dataset(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / "indptr.npy").is_file()


def _foreign_entries(folder: Path) -> list[str]:
    """What lies in a dataset's folder and is no part of it. If the manifest is damaged, the usual names count."""
    entries = [path.relative_to(folder) for pattern in ("*", "*/*") for path in sorted(folder.glob(pattern))]
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
        listed = [*manifest["arrays"].values(), manifest.get(_EDGE_ORDER)]
        files = {Path(entry["path"]) for entry in listed if isinstance(entry, dict)}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        files = {entry for entry in entries if _USUAL_FILES.fullmatch(entry.as_posix())}
    files.add(Path(MANIFEST))
    folders = {parent for file in files for parent in file.parents}
    return [
        str(entry)
        for entry in entries
        if entry.parent in folders and entry not in (folders if (folder / entry).is_dir() else files)
        if not is_partial(entry)
    ]


def _check_target(path: Path, overwrite: bool) -> None:
    check_replaceable(path, overwrite=overwrite, kind="dataset", is_ours=_is_dataset)
    if _is_dataset(path) and (foreign := _foreign_entries(path)):
        more = f" and {len(foreign) - 3} more" if len(foreign) > 3 else ""
        raise InputError(
            f"{path} also holds {', '.join(map(shown, foreign[:3]))}{more}, which replacing the dataset would delete; "
            "move that elsewhere, or choose another --out."
        )


def staged_dataset(path: Path, overwrite: bool) -> contextlib.AbstractContextManager[Path]:
    return staged_folder(path, partial(_check_target, overwrite=overwrite))


def write_data(data: GraphData, folder: Path) -> None:
    """Fills a staged folder."""
    layout, order = _Layout(data), data.graph.order
    arrays, order_entry = dict(layout.arrays), order if isinstance(order, str) else None
    manifest = layout.manifest | {_EDGE_ORDER: order_entry}
    if isinstance(order, np.ndarray):
        arrays[_EDGE_ORDER] = _Stored(order, order.dtype.name)
        manifest[_EDGE_ORDER] = arrays[_EDGE_ORDER].entry(_EDGE_ORDER)
    fingerprint, checksums = layout.start_fingerprint(), {}
    total = sum(stored.values.size * _storage(stored.dtype).itemsize for stored in arrays.values())

    def take_in(name: str, block: memoryview) -> None:
        bar.update(len(block))
        if name in layout.arrays:
            fingerprint.update(block)

    with progress_bar("fingerprinting", total, "B") as bar:
        for name, stored in arrays.items():
            stored.write(path := folder / f"{name}.npy", folder)
            checksums[f"{name}.npy"] = checksum_of_written(path, stored.chunks(), partial(take_in, name))
    manifest |= {"fingerprint": fingerprint.hexdigest(), "checksums": checksums}
    write_json(folder / MANIFEST, manifest | {"manifest_checksum": manifest_checksum(manifest)})


class _Reader:
    """Maps the arrays that a manifest lists, and checks each against its entry."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self._folder, self._manifest = folder, manifest

    def read(self) -> GraphData:
        (nodes,), (edges,), examples = (self._manifest[key] for key in ("node_sets", "edge_sets", "examples"))
        weights = edges["weights"] and self._vector(edges["weights"], "float32")
        indptr, indices = self._vector(edges["indptr"], "int64"), self._vector(edges["indices"], "int32", "int64")
        order = self._manifest.get(_EDGE_ORDER)
        order = order if order in (None, "stored") else self._mapped(order, ("int32", "int64"), (1,))
        graph = Graph(indptr, indices, weights, order)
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
        return self._mapped(self._manifest["arrays"][name], dtypes, dimensions)

    def _mapped(self, entry: dict[str, Any], dtypes: tuple[str, ...], dimensions: tuple[int, ...]) -> np.ndarray:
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


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        problem = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {problem}; make a dataset with `fast-trainer import SOURCE --out DATASET`.")
    manifest = read_versioned_json(folder / MANIFEST, FORMAT_VERSION)
    requires = manifest.get("requires", [])
    unknown = [str(r) for r in (requires if isinstance(requires, list) else [requires])]
    if unknown := [name for name in unknown if name not in _KNOWN_REQUIREMENTS]:
        raise InputError(f"{folder} requires {shown(unknown)}, which this version lacks; upgrade fast-trainer.")
    return manifest


def read_data(folder: Path) -> tuple[GraphData, str]:
    """Maps a dataset, in time that does not depend on its size. Also returns its fingerprint."""
    manifest = _read_manifest(folder)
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


def verify_folder(folder: Path) -> bool:
    """Reads every file that is on this machine, and raises if one has changed since it was written.

    A dataset without checksums is compared with its fingerprint. That takes all parts, so this returns False
    if some are absent.
    """
    manifest = _read_manifest(folder)
    if "checksums" in manifest:
        with blaming(folder):
            if manifest.get("manifest_checksum") != manifest_checksum(manifest):
                raise InputError(f"The checksum shows a change in {MANIFEST}.")
            check_files(folder, manifest["checksums"])
        return True
    data, fingerprint = read_data(folder)
    try:
        found = compute_fingerprint(data)
    except AbsentPart:
        return False
    with blaming(folder):
        if found != fingerprint:
            data.check()
            raise InputError("It does not match its fingerprint, and has no checksums to tell which file changed.")
    return True
