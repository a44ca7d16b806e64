"""PyG's own data set classes, as `pyg:Class` or `pyg:Class/name`. Their readers may unpickle."""

import contextlib
import inspect
import sys
from typing import Any

from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.data._arrays import as_numpy
from fast_trainer.data._from_pyg import PygGraph
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import NodeSet
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._typed_arrays import TypedArrays, chunks_of


def read_pyg(spec: str, job: ImportJob) -> GraphData:
    """The relations stay as PyG has them, unless `--undirected` asks for their reverses."""
    source = PygGraph(_load(spec, job))
    arrays = TypedArrays(job, source.counts)
    for key in source.edges:
        graph = source.graph(key)
        arrays.add(key, chunks_of(graph), graph.weights is not None)
    if job.config.undirected:
        arrays.add_reverses()
    examples = source.examples(job.config.task, job.split_number, splits_at_random=False)
    node_sets = {}
    for name, count in source.counts.items():
        with source.naming(name):
            x, writer = source.get(name, "x"), arrays.feature_writer(name)
            features = None if x is None else writer.write_array(as_numpy(x, "x"), count, f"x of pyg:{spec}")
        node_sets[name] = NodeSet(count, features)
    return GraphData(node_sets, arrays.edge_sets, examples)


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
