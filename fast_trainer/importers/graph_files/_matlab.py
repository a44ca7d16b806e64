"""MATLAB's `.mat` files up to version 7, read by SciPy."""

import math
import struct
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.io
import scipy.sparse

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._files import check_room
from fast_trainer.data._arrays import NpyWriter, rows_per_chunk
from fast_trainer.data._features import check_feature_count
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.graph_files._contents import MAX_CELLS, Contents, check_adjacency_shape, from_matrix
from fast_trainer.importers.graph_files._source import blaming, too_large, unpacked

MAX_BYTES = 2 << 30
MAX_FEATURE_CELLS = 1 << 32
_ADJACENCY = ("a", "network", "problem.a", "adj", "adjacency", "homo", "net", "w", "graph")
_FEATURES = ("attributes", "features", "feature", "attrb", "fea", "feat", "x")
_LABELS = ("label", "labels", "group", "gnd", "y")
_FACEBOOK_COLUMNS = ("status", "gender", "major", "minor", "dorm", "year", "high_school")
"""Facebook100 has these columns in `local_info`. They are codes, and 0 means unknown."""
_HEADER_BYTES, _COMPRESSED, _PACKED_BLOCK_BYTES = 128, 15, 1 << 14


def read_matlab(path: Path, size: int, job: ImportJob) -> Contents:
    with blaming(path, "a MATLAB file"), warnings.catch_warnings(action="ignore"):
        variables = _load(path, unpacked(path, size, job))
    name = _adjacency_name(path, variables, job.config.sheet)
    matrix = variables.pop(name)
    entries = matrix.nnz if scipy.sparse.issparse(matrix) else matrix.size
    check_adjacency_shape(f"{path}: {name}", matrix.shape[0], matrix.shape[1], entries)
    matrix = scipy.sparse.csr_matrix(matrix, dtype=np.float64)
    matrix.eliminate_zeros()
    undirected = (matrix != matrix.T).nnz == 0
    contents = from_matrix(scipy.sparse.triu(matrix) if undirected else matrix.tocoo(), True, undirected, job)
    if job.config.nodes is None:
        _add_node_data(path, variables, contents, job)
    unused = f"; unused: {shown(list(variables))}" if variables else ""
    job.notes.append(f"variables: the edges lead from row to column of {shown(name)}{unused}")
    return contents


def _load(path: Path, stored_at: Path) -> dict[str, Any]:
    """Returns the matrices of numbers by name. A struct's fields are named like `Problem.A`."""
    with stored_at.open("rb") as file:
        start = file.read(_HEADER_BYTES)
        if start.startswith((b"MATLAB 7.3", b"\x89HDF", b"# Created by Octave")):
            kind = "in Octave's text format" if start.startswith(b"#") else "a MATLAB v7.3 (HDF5) file"
            raise InputError(f"{path} is {kind}, which is not read; save it again with save(FILE, '-v7').")
        if start.startswith(b"MATLAB"):
            _check_unpacked_size(path, file, "<" if start.endswith(b"IM") else ">")
        listed = scipy.io.whosmat(file)
        names = [name for name, shape, kind in listed if kind not in ("cell", "struct") or math.prod(shape) == 1]
        pending = list(scipy.io.loadmat(file, variable_names=names).items())
    variables = {}
    for name, value in pending:
        if scipy.sparse.issparse(value):
            value = value.tocsc()
            value.check_format(full_check=True)
        elif not isinstance(value, np.ndarray) or name.startswith("__"):
            continue
        if value.dtype.names and value.size == 1:
            pending += ((f"{name}.{field}", value[field].item()) for field in value.dtype.names)
        elif value.dtype.kind in "biuf" and value.ndim == 2:
            variables[name] = value
    return variables


def _check_unpacked_size(path: Path, file: Any, byte_order: str) -> None:
    """Unpacks each compressed variable without keeping it, which also verifies its checksum."""
    total = 0
    while len(tag := file.read(8)) == 8:
        kind, left = struct.unpack(f"{byte_order}II", tag)
        unpacker = zlib.decompressobj()
        while left:
            if not (block := file.read(min(left, _PACKED_BLOCK_BYTES))):
                raise InputError(f"{path} is truncated; fetch it again.")
            left -= len(block)
            total += len(unpacker.decompress(block) if kind == _COMPRESSED else block)
            if total > MAX_BYTES:
                raise too_large(path, "MATLAB", MAX_BYTES)


def _named(variables: dict[str, Any], names: Sequence[str]) -> list[str]:
    return [name for wanted in names for name in variables if name.casefold() == wanted.strip().casefold()]


def _adjacency_name(path: Path, variables: dict[str, Any], wanted: str | None) -> str:
    if wanted is not None:
        found = [wanted] if wanted in variables else _named(variables, [wanted])
    else:
        square = {name: value for name, value in variables.items() if value.shape[0] == value.shape[1] > 1}
        unknown = [name for name in square if name.casefold() not in (*_FEATURES, *_LABELS)]
        found = _named(square, _ADJACENCY) or _named(variables, _ADJACENCY[:3]) or unknown
    if len(found) != 1:
        shapes = [f"{shown(name)} ({value.shape[0]} by {value.shape[1]})" for name, value in variables.items()]
        problem = "does not say which variable holds the edges" if wanted is None else f"has no matrix {shown(wanted)}"
        raise InputError(
            f"{path} {problem}; name a square matrix with --sheet. It has {', '.join(shapes[:20]) or 'no matrix'}."
        )
    return found[0]


def _add_node_data(path: Path, variables: dict[str, Any], contents: Contents, job: ImportJob) -> None:
    """Moves the variables that describe nodes into `contents`, unless an option takes their place."""
    config, count = job.config, len(contents.nodes)

    def take(name: str, most_cells: int = MAX_CELLS) -> Any:
        matrix = variables.pop(name)
        matrix = matrix.T if matrix.shape[0] != count == matrix.shape[1] else matrix
        size = f"{path}: {name} is {matrix.shape[0]:,} by {matrix.shape[1]:,}"
        if matrix.shape[0] != count:
            raise InputError(f"{size}, but needs a row for each of the {count:,} nodes; correct it, or check --sheet.")
        check_feature_count(matrix.shape[1])
        if math.prod(matrix.shape) > most_cells:
            raise InputError(f"{size}; the limit is {most_cells:,} cells, so keep fewer columns.")
        return matrix.tocsr() if scipy.sparse.issparse(matrix) else matrix

    label_column = config.label_column if config.labels is None else None
    for name in dict.fromkeys(_named(variables, ["local_info", *(label_column or "").split(",")])):
        if name.casefold() in _LABELS and min(variables[name].shape) > 1:
            raise InputError(f"{path}: {name} has several columns, and is the labels by default; drop --label-column.")
        _add_columns(name, _dense(take(name)), contents)
    if config.features is None and (names := _named(variables, _FEATURES)):
        contents.arrays["features"] = _saved(take(names[0], MAX_FEATURE_CELLS), "features", np.float32, job), names[0]
    if config.labels is None and config.label_column is None and (names := _named(variables, _LABELS)):
        labels = _dense(take(names[0]))
        if config.task in (None, "multiclass", "binary") and _is_one_hot(labels):
            labels = np.where(labels.any(axis=1), labels.argmax(axis=1) + 1, np.nan)[:, None]
        contents.arrays["labels"] = _saved(labels, "labels", np.float64, job), names[0]


def _add_columns(name: str, values: np.ndarray, contents: Contents) -> None:
    width = values.shape[1]
    names: Sequence[str] = [name] if width == 1 else [f"{name}_{column + 1}" for column in range(width)]
    if is_facebook := name == "local_info" and width == len(_FACEBOOK_COLUMNS):
        contents.categories = names = _FACEBOOK_COLUMNS
    for title, column in zip(names, values.astype(np.float64).T, strict=True):
        contents.nodes = contents.nodes.append_column(title, pa.array(column, mask=(column == 0) & is_facebook))


def _dense(matrix: Any) -> np.ndarray:
    return np.asarray(matrix.toarray() if scipy.sparse.issparse(matrix) else matrix)


def _is_one_hot(labels: np.ndarray) -> bool:
    return bool(labels.shape[1] > 1 and ((labels == 0) | (labels == 1)).all() and (labels.sum(axis=1) <= 1).all())


def _saved(matrix: Any, role: str, dtype: type, job: ImportJob) -> Path:
    path, (count, width) = job.scratch / f"matlab-{role}.npy", matrix.shape
    check_room(count * width * 8, job.scratch, f"The {role}, as {width:,} dense columns,")
    writer, step = NpyWriter(path, dtype, (width,)), rows_per_chunk(8 * max(width, 1))
    with np.errstate(over="ignore"):
        for start in range(0, count, step):
            writer.append(_dense(matrix[start : start + step]).astype(dtype))
    writer.finish()
    return path
