"""From a sample to a `Data` with every attribute sliced."""

import copy
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.loader.utils import index_select
from torch_geometric.utils import to_edge_index

from fast_trainer import _native
from fast_trainer.data._arrays import native_table
from fast_trainer.pyg._sampler import ADJACENCIES


class Slicer:
    def __init__(self, max_idle_buffers: int) -> None:
        self._max_idle = max_idle_buffers
        self._pools: defaultdict[str, _native.BufferPool] = defaultdict(lambda: _native.BufferPool(max_idle_buffers))

    def __reduce__(self) -> tuple[Any, ...]:
        return Slicer, (self._max_idle,)

    @staticmethod
    def levels(data: Any) -> dict[str, str]:
        """Each attribute that is sliced, and by which field of the sample."""
        names = [name for name in data.keys() if name not in ("edge_index", *ADJACENCIES)]  # noqa: SIM118
        nodes = {name: "node" for name in names if data.is_node_attr(name)}
        return nodes | {name: "edge" for name in names if data.is_edge_attr(name)}

    def plain_rows(self, data: Any, levels: dict[str, str], out: Any) -> dict[str, Tensor]:
        """Slices what lies as plain rows in host memory. Any thread may call it."""
        rows = {}
        for name, level in levels.items():
            value, index = data[name], getattr(out, level)
            if index is not None and _is_plain(value) and data.__cat_dim__(name, value, data._store) == 0:
                rows[name] = self._gather(self._pools[name], value, index)
        return rows

    def batch(self, data: Any, out: Any, ready: dict[str, Tensor]) -> Any:
        batch = copy.copy(data)
        for name, level in self.levels(data).items():
            batch[name] = ready[name] if name in ready else _sliced(data, name, getattr(out, level))
        if "num_nodes" in data._store:
            batch.num_nodes = len(out.node)
        if data.edge_index is not None:
            batch.edge_index = _stacked(out.row, out.col).to(data.edge_index.device)
        for name in set(ADJACENCIES) & set(data.keys()):
            batch[name] = _adjacency(data[name], out, transposed=name == "adj_t")
        for name, ids in (("n_id", out.node), ("e_id", out.edge)):
            if name not in batch:
                batch[name] = ids
        batch.batch, batch.input_id, batch.seed_time = out.batch, out.metadata[0], out.metadata[1]
        batch.num_sampled_nodes, batch.num_sampled_edges = out.num_sampled_nodes, out.num_sampled_edges
        if out.orig_row is not None:
            batch._orig_edge_index = torch.stack([out.orig_row, out.orig_col])
        batch.batch_size = len(out.metadata[0])
        return batch

    @staticmethod
    def _gather(pool: _native.BufferPool, value: Any, index: Tensor) -> Tensor:
        is_tensor = isinstance(value, Tensor)
        rows = value.reshape(len(value), -1)
        table = native_table([rows.view(torch.uint8).numpy() if is_tensor else rows])
        dtype = value.dtype if is_tensor else torch.from_numpy(np.zeros(0, value.dtype)).dtype
        if len(index) == 0:
            return torch.empty(0, *value.shape[1:], dtype=dtype)
        gathered = pool.gather(table, index.long().contiguous().numpy())
        return torch.frombuffer(gathered.bytes(), dtype=dtype).view(-1, *value.shape[1:])


def _is_plain(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > 0 and value.flags.c_contiguous and value.dtype.kind in "biuf" and value.dtype.isnative
    if type(value) is not Tensor or value.layout != torch.strided or value.requires_grad or not value.is_cpu:
        return False
    return value.numel() > 0 and value.is_contiguous() and value.stride(-1) == 1 and not value.is_complex()


def _sliced(data: Any, name: str, index: Tensor | None) -> Any:
    value = data[name]
    if index is None:
        return None
    if isinstance(value, list | tuple):
        return [value[position] for position in index.tolist()]
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
        return value[index.numpy()]
    dim = data.__cat_dim__(name, value, data._store)
    return index_select(value, index.to(getattr(value, "device", "cpu")), dim if isinstance(dim, int) else 0)


def _stacked(row: Tensor, col: Tensor) -> Tensor:
    """The sampler's two rows already lie one after the other."""
    whole = row._base
    is_whole = whole is not None and whole is col._base and whole.shape == (2, len(row)) and len(row) == len(col)
    if whole is not None and is_whole and (row.storage_offset(), col.storage_offset()) == (0, len(row)):
        return whole
    return torch.stack([row, col])


def _adjacency(whole: Any, out: Any, transposed: bool) -> Any:
    """In the same form: torch_sparse's, or one of torch's sparse layouts."""
    size, (rows, columns) = (len(out.node),) * 2, (out.col, out.row) if transposed else (out.row, out.col)
    if not isinstance(whole, Tensor):
        values = whole.storage.value()
        values = None if values is None else values[out.edge.to(values.device)].cpu()
        return type(whole)(row=rows, col=columns, value=values, sparse_sizes=size).to(whole.device())
    values = whole.values() if whole.layout == torch.sparse_csr else to_edge_index(whole)[1]
    pairs, values = torch.stack([rows, columns]).to(values.device), values[out.edge.to(values.device)]
    sparse = torch.sparse_coo_tensor(pairs, values, (*size, *values.shape[1:]), check_invariants=False).coalesce()
    return sparse if whole.layout == torch.sparse_coo else sparse.to_sparse(layout=whole.layout)
