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
from fast_trainer.data._contents import Contents, Ragged
from fast_trainer.data._features import STORAGE, Features
from fast_trainer.data._graph import Graph, index_dtype
from fast_trainer.data._labels import Labels

FORMAT_VERSION = 1
MANIFEST = "dataset.json"
_KNOWN_REQUIREMENTS = {"subgraphs", "parts"}


class AbsentPart(InputError):
    """A part's feature file is not on this machine."""


def _storage(dtype: str) -> np.dtype:
    return STORAGE.get(dtype) or np.dtype(dtype)


@dataclass(frozen=True)
class _Stored:
    values: np.ndarray
    dtype: str

    def chunks(self) -> Iterator[np.ndarray]:
        return (packed(chunk, _storage(self.dtype)) for _, chunk in row_chunks(self.values))


class _Layout:
    """The manifest of some contents, and their arrays by name."""

    def __init__(self, contents: Contents) -> None:
        self.arrays: dict[str, _Stored] = {}
        self.manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "requires": [name for name in sorted(_KNOWN_REQUIREMENTS) if getattr(contents, name) is not None],
            "node_sets": [self._node_set(contents)],
            "edge_sets": [self._edge_set(contents.graph)],
            "examples": self._examples(contents),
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

    def _node_set(self, contents: Contents) -> dict[str, Any]:
        features = contents.features
        return {
            "name": "node",
            "count": contents.graph.num_nodes,
            "parts": list(contents.book.offsets),
            "original_index": self._add("original_index", contents.original_index),
            "features": features
            and [
                self._add(f"features/{part:05d}", features.part(part), features.dtype)
                for part in range(len(features.book))
            ],
            "feature_encodings": contents.encodings,
            "ids": self._add_lists("ids", contents.node_ids),
        }

    def _edge_set(self, graph: Graph) -> dict[str, Any]:
        return {
            "name": "edge",
            "source": "node",
            "target": "node",
            "count": graph.num_edges,
            "indptr": self._add("indptr", graph.indptr),
            "indices": self._add("indices", graph.indices, index_dtype(graph.num_nodes).name),
            "weights": self._add("edge_weight", graph.weights),
        }

    def _examples(self, contents: Contents) -> dict[str, Any]:
        labels = contents.labels
        return {
            "node_set": "node",
            "subgraph_members": self._add_lists("subgraph_members", contents.subgraphs),
            "subgraph_ids": self._add_lists("subgraph_ids", contents.subgraph_ids),
            "task": labels and labels.task,
            "labels": labels and self._add("labels", labels.values),
            "class_names": labels and list(labels.names),
            # Numbered files, because a split's name is the user's text.
            "splits": {
                name: self._add(f"splits/{number:05d}", ids)
                for number, (name, ids) in enumerate(contents.splits.items())
            },
        }


def fingerprint_of(contents: Contents) -> str:
    return _Layout(contents).fingerprint(progress=False)


def _is_dataset(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / "indptr.npy").is_file()


def staged_dataset(path: Path, overwrite: bool) -> contextlib.AbstractContextManager[Path]:
    return staged_folder(path, partial(check_replaceable, overwrite=overwrite, kind="dataset", is_ours=_is_dataset))


def write_contents(contents: Contents, folder: Path) -> None:
    """Fills a staged folder. An array that maps a scratch file inside it is moved, not copied."""
    layout = _Layout(contents)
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
    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self._folder, self._manifest = folder, manifest

    def contents(self) -> Contents:
        (nodes,), (edges,), examples = (self._manifest[key] for key in ("node_sets", "edge_sets", "examples"))
        weights = edges["weights"] and self._vector(edges["weights"], "float32")
        graph = Graph(self._vector(edges["indptr"], "int64"), self._vector(edges["indices"], "int32", "int64"), weights)
        book, original_index = RangePartitionBook(tuple(nodes["parts"])), nodes.get("original_index")
        if (nodes["count"], book.total, edges["count"]) != (graph.num_nodes, graph.num_nodes, graph.num_edges):
            raise InputError(f"Its arrays hold {graph.num_nodes} nodes and {graph.num_edges} edges, unlike {MANIFEST}.")
        return Contents(
            graph,
            features=self._features(nodes["features"], book),
            labels=self._labels(examples),
            splits={name: self._vector(array, "int64") for name, array in examples["splits"].items()},
            node_ids=self._lists(nodes["ids"], "uint8"),
            subgraphs=self._lists(examples["subgraph_members"], "int64"),
            subgraph_ids=self._lists(examples["subgraph_ids"], "uint8"),
            encodings=nodes["feature_encodings"],
            parts=book if original_index or len(book) > 1 else None,
            original_index=original_index and self._vector(original_index, "int64"),
        )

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


def read_contents(folder: Path) -> tuple[Contents, str]:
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
            contents, fingerprint = reader.contents(), str(manifest["fingerprint"])
        except InputError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{MANIFEST} has a missing or wrong entry ({first_line(error)}).") from error
        contents.check_shapes()
    return contents, fingerprint
