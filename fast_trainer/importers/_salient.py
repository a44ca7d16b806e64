"""SALIENT's folder of `torch.save` files, loaded as plain tensors only."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

from fast_trainer.core._errors import InputError, first_line
from fast_trainer.data._arrays import as_numpy
from fast_trainer.data._from_memory import graph_from_csr
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._labels import labels_from_array
from fast_trainer.data._splits import checked_splits
from fast_trainer.importers._job import ImportJob


def is_salient_folder(folder: Path) -> bool:
    return (folder / "rowptr.pt").is_file()


def _load(path: Path, required: bool = False) -> Any:
    import torch

    if not path.is_file():
        if required:
            raise InputError(f"{path} is missing.")
        return None
    # Before 2.6, a crafted file could run code even with weights_only (CVE-2025-32434).
    if torch.__version__ < "2.6":
        raise InputError(f"Reading {path} safely needs torch 2.6 or later; upgrade torch.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is damaged or holds more than tensors, so it is not unpickled.") from error
    except Exception as error:
        raise InputError(f"{path} is damaged ({first_line(error)}).") from error


def read_salient(folder: Path, job: ImportJob) -> GraphData:
    indptr, indices = (_load(folder / name, required=True) for name in ("rowptr.pt", "col.pt"))
    try:
        graph = job.sorted_copy(graph_from_csr(indptr, indices, None))
    except InputError as error:
        raise InputError(f"{folder / 'rowptr.pt'} and col.pt are not a graph: {error}") from error
    x, y, splits = (_load(folder / name) for name in ("x.pt", "y.pt", "split_idx.pt"))
    if not isinstance(splits, dict | None):
        raise InputError(f"{folder / 'split_idx.pt'} must hold a dict of train, valid and test.")
    count, x_name = graph.num_nodes, str(folder / "x.pt")
    return GraphData.plain(
        graph,
        None if x is None else job.features.write_array(as_numpy(x, x_name), count, x_name),
        None if y is None else labels_from_array(y, count, str(folder / "y.pt"), job.config.task),
        checked_splits(splits or {}, count),
    )
