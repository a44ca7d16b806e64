"""What the custom operators share: recycled outputs, and views for the C++ core."""

from typing import overload

import numpy as np
import torch
from torch import Tensor

from fast_trainer.core._workspace import WORKSPACE

_LEAST_RECYCLED_BYTES = 128 << 10


def new_matrix(rows: int, columns: int) -> Tensor:
    """Returns an uninitialised float32 matrix. Large ones come from the pool, since fresh pages are slow to fill."""
    if 4 * rows * columns < _LEAST_RECYCLED_BYTES:
        return torch.empty(rows, columns, dtype=torch.float32, device="cpu")
    return torch.from_numpy(WORKSPACE.acquire(4 * rows * columns).bytes().view(np.float32).reshape(rows, columns))


@overload
def matrix(tensor: Tensor) -> np.ndarray: ...
@overload
def matrix(tensor: None) -> None: ...
def matrix(tensor: Tensor | None) -> np.ndarray | None:
    """Returns a NumPy view for the C++ core, copying the tensor only if its rows are not contiguous."""
    if tensor is None:
        return None
    return (tensor if tensor.stride(1) == 1 else tensor.contiguous()).detach().numpy()


def runs_natively(*tensors: Tensor | None) -> bool:
    return all(tensor is None or (tensor.is_cpu and tensor.dtype == torch.float32) for tensor in tensors)
