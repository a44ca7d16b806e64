"""Decides when the layers' kernels apply, and turns tensors into the fields of their structs."""

import torch
from torch import Tensor

from fast_trainer.core._kernels import has_kernels, launch

_ROW_TYPES = (torch.float32, torch.bfloat16)


def runs_kernels(x: Tensor, *others: Tensor | None) -> bool:
    """Whether x is a matrix on a device with kernels, and all types, autocast's included, are ones that they read."""
    return (
        has_kernels(x.device)
        and x.ndim == 2
        and x.shape[1] > 0
        and result_type(x) in _ROW_TYPES
        and all(tensor is None or (tensor.dtype in _ROW_TYPES and tensor.device == x.device) for tensor in (x, *others))
    )


def result_type(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def rows(matrix: Tensor | None) -> tuple[Tensor | None, int, bool]:
    """Returns a `Rows` struct. A vector is one row. The tuple keeps a copy alive, if one was needed."""
    if matrix is None:
        return None, 0, False
    matrix = matrix if matrix.stride(-1) == 1 else matrix.contiguous()
    return matrix, matrix.stride(0), matrix.dtype == torch.bfloat16


def contiguous(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if tensor is None else tensor.contiguous() for tensor in tensors)


def block_edges(indptr: Tensor, indices: Tensor | None) -> tuple[object, ...]:
    """Returns a `BlockEdges` struct."""
    return *contiguous(indptr, indices), len(indptr) - 1, 0 if indices is None else len(indices)


def edges_by_source(indptr: Tensor, sources: Tensor, order: Tensor, num_src: int) -> tuple[Tensor, ...]:
    """Returns an `EdgesBySource` struct, given the values and indices of the edges' stable sort by source."""
    index = indptr.new_empty(num_src + 1), order, torch.empty_like(sources)
    count = max(num_src + 1, len(order))
    launch("IndexBySource", indptr.device, count, block_edges(indptr, None), sources, num_src, index)
    return index


def pack_size(x: Tensor, width: int) -> int:
    """Returns how many columns of x a thread takes. A kernel's name ends in this number."""
    return 8 if x.dtype == torch.bfloat16 and width % 8 == 0 else 4


def launch_on_packs(name: str, x: Tensor, num_slices: int, width: int, *fields: object) -> None:
    """Runs a kernel for each pack of `num_slices` slices of `width` columns. The packs suit the type of x."""
    size = pack_size(x, width)
    launch(f"{name}{size}", x.device, num_slices * -(-width // size), *fields)


def padded(width: int) -> int:
    """Rounds a width up to what tensor cores need."""
    return width + -width % 8
