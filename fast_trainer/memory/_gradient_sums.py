"""Under a dispatch mode, autograd adds two gradients of one tensor out of place, where it would else reuse one.

The fresh pages would cost more than all else that watching a step does, so such sums go into pooled memory.
"""

from typing import Any

import torch
from torch import Tensor

from fast_trainer.core._workspace import WORKSPACE

ADD = torch.ops.aten.add.Tensor
_LEAST_POOLED_BYTES = 1 << 20


def add(first: Any, second: Any, **options: Any) -> Tensor:
    if (
        torch._C._current_graph_task_id() == -1
        or not type(first) is type(second) is Tensor
        or not all(term.is_cpu and term.layout is torch.strided and term.is_contiguous() for term in (first, second))
        or first.is_nested
        or (first.shape, first.dtype) != (second.shape, second.dtype)
        or first.nbytes < _LEAST_POOLED_BYTES
    ):
        return ADD(first, second, **options)
    storage = torch.from_numpy(WORKSPACE.acquire(first.nbytes).bytes()).untyped_storage()
    out = first.new_empty(0).set_(storage, 0, first.shape, first.stride())
    return torch.ops.aten.add.out(first, second, **options, out=out)
