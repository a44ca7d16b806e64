"""Turns a sample into a `Data` in which every attribute of nodes or edges is sliced."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader.utils import index_select
from torch_geometric.sampler import SamplerOutput
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import to_edge_index

from fast_trainer import _native
from fast_trainer.data._arrays import concatenated_ranges, native_table

ADJACENCIES = ("adj_t", "adj")


class PlainAttribute(NamedTuple):
    """An attribute whose rows lie contiguously in host memory, so that the C++ core can gather them."""

    name: str
    value: Tensor | np.ndarray
    table: _native.Table
    of_edges: bool

    def as_tensor(self, gathered: _native.Buffer) -> Tensor:
        value, raw = self.value, gathered.bytes()
        dtype = value.dtype if isinstance(value, Tensor) else torch.from_numpy(np.zeros(0, value.dtype)).dtype
        flat = torch.frombuffer(raw, dtype=dtype) if len(raw) else torch.empty(0, dtype=dtype)
        return flat.view(-1, *value.shape[1:])


def sliceable(data: Data, weight_attr: str | None) -> dict[str, bool]:
    """Maps each attribute that has a value for every node or every edge to whether it belongs to the edges."""
    names = [name for name in data.keys() if name not in ("edge_index", *ADJACENCIES)]  # noqa: SIM118
    of_nodes = {name: False for name in names if data.is_node_attr(name)}
    return of_nodes | {name: True for name in names if name == weight_attr or data.is_edge_attr(name)}


def as_plain(data: Data, name: str, of_edges: bool) -> PlainAttribute | None:
    """Returns None for an attribute that the core cannot gather."""
    if not _is_plain(value := data[name]) or data.__cat_dim__(name, value, data.stores[0]) != 0:
        return None
    rows = value.reshape(len(value), -1)
    table = native_table([rows.view(torch.uint8).numpy() if isinstance(rows, Tensor) else rows])
    return PlainAttribute(name, value, table, of_edges)


def sliced_data(
    data: Data, out: SamplerOutput, gathered: dict[str, Tensor], maker: _native.SubgraphMaker, weight_attr: str | None
) -> Data:
    """Builds the batch that PyG would, from the `gathered` attributes and slices of the others."""
    batch = copy.copy(data)
    for name, of_edges in sliceable(data, weight_attr).items():
        batch[name] = gathered[name] if name in gathered else _sliced(data, name, of_edges, out, maker.pool_of(name))
    if "num_nodes" in data.stores[0]:
        batch.num_nodes = len(out.node)
    if data.edge_index is not None:
        edge_index = gathered["edge_index"] if "edge_index" in gathered else torch.stack([out.row, out.col])
        batch.edge_index = edge_index.to(data.edge_index.device)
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


def _is_plain(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > 0 and value.flags.c_contiguous and value.dtype.kind in "biuf" and value.dtype.isnative
    if type(value) is not Tensor or value.layout != torch.strided or value.requires_grad or not value.is_cpu:
        return False
    return value.numel() > 0 and value.is_contiguous() and value.stride(-1) == 1 and not value.is_complex()


def _sliced(data: Data, name: str, of_edges: bool, out: SamplerOutput, pool: _native.BufferPool) -> object:
    value, index = data[name], out.edge if of_edges else out.node
    if index is None:
        return None
    if plain := as_plain(data, name, of_edges):
        return plain.as_tensor(pool.gather(plain.table, index.long().contiguous().numpy()))
    if isinstance(value, list | tuple):
        return [value[position] for position in index.tolist()]
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
        return value[index.numpy()]
    dim = data.__cat_dim__(name, value, data._store)
    index, dim = index.to(getattr(value, "device", "cpu")), dim if isinstance(dim, int) else 0
    if isinstance(value, Tensor) and value.layout != torch.strided:
        return _sparse_slice(value, index, dim)
    return index_select(value, index, dim)


def _sparse_slice(value: Tensor, index: Tensor, dim: int) -> Tensor:
    """Keeps the layout, except that a layout of blocks becomes COO. torch itself can slice only COO."""
    if value.layout == torch.sparse_csr and dim == 0 and value.crow_indices().ndim == 1:
        starts, ends = (value.crow_indices()[rows].cpu().numpy() for rows in (index, index + 1))
        entries, offsets = (torch.from_numpy(a).to(value.device) for a in concatenated_ranges(starts, ends - starts))
        columns, shape = value.col_indices()[entries].long(), (len(index), *value.shape[1:])
        return torch.sparse_csr_tensor(offsets, columns, value.values()[entries], shape, check_invariants=False)
    rows = value.to_sparse_coo().index_select(dim, index).coalesce()
    return rows.to_sparse(layout=value.layout) if value.layout in (torch.sparse_csr, torch.sparse_csc) else rows


def _adjacency(whole: Tensor | SparseTensor, out: SamplerOutput, transposed: bool) -> Tensor | SparseTensor:
    """Returns the sample's adjacency in the form of `whole`: torch_sparse's, or one of torch's sparse layouts."""
    size, (rows, columns) = (len(out.node),) * 2, (out.col, out.row) if transposed else (out.row, out.col)
    if not isinstance(whole, Tensor):
        values = whole.storage.value()
        values = None if values is None else values[out.edge.to(values.device)].cpu()
        return type(whole)(row=rows, col=columns, value=values, sparse_sizes=size).to(whole.device())
    values = whole.values() if whole.layout == torch.sparse_csr else to_edge_index(whole)[1]
    pairs, values = torch.stack([rows, columns]).to(values.device), values[out.edge.to(values.device)]
    sparse = torch.sparse_coo_tensor(pairs, values, (*size, *values.shape[1:]), check_invariants=False).coalesce()
    return sparse if whole.layout == torch.sparse_coo else sparse.to_sparse(layout=whole.layout)
