"""PyG's own data set classes, as `pyg:Class` or `pyg:Class/name`. Their readers may unpickle."""

import contextlib
import inspect
import sys
from typing import Any

from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.data._arrays import as_numpy
from fast_trainer.data._from_memory import data_from_arrays, graph_from_pyg, splits_from_pyg
from fast_trainer.data._graph_data import GraphData
from fast_trainer.importers._job import ImportJob


def read_pyg(spec: str, job: ImportJob) -> GraphData:
    data = _load(spec, job)
    graph = graph_from_pyg(data)
    splits = splits_from_pyg(data, job.split_number) or {}
    imported = data_from_arrays(job.sorted_copy(graph), None, data.y, splits, job.config.task)
    if data.x is None:
        return imported
    features = job.features.write_array(as_numpy(data.x, "x"), graph.num_nodes, f"x of pyg:{spec}")
    return imported.with_nodes(features=features)


def _load(spec: str, job: ImportJob) -> Any:
    import torch_geometric.datasets

    class_name, _, name = spec.partition("/")
    if class_name not in torch_geometric.datasets.__all__:
        raise InputError(f"PyG has no data set class {shown(class_name)}; write, say, pyg:Planetoid/Cora.")
    dataset_class = getattr(torch_geometric.datasets, class_name)
    parameters = inspect.signature(dataset_class).parameters
    # Some classes keep their files directly under the root, so each class gets its own root by default.
    root = job.download_root if job.config.root else job.download_root / "pyg" / class_name
    arguments = ({"root": str(root)} if "root" in parameters else {}) | ({"name": name} if name else {})
    try:
        with contextlib.redirect_stdout(sys.stderr):
            dataset = dataset_class(**arguments)
    except Exception as error:
        raise InputError(
            f"PyG could not load {spec} from {root} ({type(error).__name__}: {first_line(error)}); "
            "check the name, and that --root is writable and holds the raw files or can download them."
        ) from error
    if len(dataset) != 1:
        raise InputError(f"pyg:{spec} holds {len(dataset)} graphs, but a dataset is one graph.")
    return dataset[0]
