"""Workarounds for the places where torch acts differently under a dispatch mode."""

import contextlib
import sys
import traceback
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fast_trainer.core._workspace import WORKSPACE

PRODUCTS = {"prod", "cumprod", "cumprod_"}
COPIES_IN_PRODUCT_NODES = 5
_PRODUCT_NODES = {"ProdBackward0", "ProdBackward1", "CumprodBackward0"}
_ADD = torch.ops.aten.add.Tensor
_LEAST_POOLED_BYTES = 1 << 20


def run(function: Any, args: Any, kwargs: Any, tensors: list[Tensor], is_plain_call: bool) -> Any:
    if not is_plain_call or (tensors and tensors[0].dtype.is_complex):
        return _with_lazy_conjugates(function, args, kwargs)
    if function is _ADD and _is_large_gradient_sum(tensors):
        return _pooled_sum(*args, **kwargs)
    return function(*args, **kwargs)


def _is_large_gradient_sum(terms: list[Tensor]) -> bool:
    return (
        len(terms) == 2
        and terms[0].nbytes >= _LEAST_POOLED_BYTES
        and torch._C._current_graph_task_id() != -1
        and all(term.is_cpu and term.is_contiguous() for term in terms)
        and (terms[0].shape, terms[0].dtype) == (terms[1].shape, terms[1].dtype)
    )


def _pooled_sum(first: Tensor, second: Tensor, **options: Any) -> Tensor:
    """Adds two gradients into a pooled buffer.

    Under a dispatch mode, autograd adds gradients out of place. Fresh pages for those sums would cost more than all the
    rest of the planner's work.
    """
    storage = torch.from_numpy(WORKSPACE.acquire(first.nbytes).bytes()).untyped_storage()
    out = first.new_empty(0).set_(storage, 0, first.shape, first.stride())
    return torch.ops.aten.add.out(first, second, **options, out=out)


def leave_if_in_product_node() -> bool:
    """Switches the dispatch mode off for the current autograd node if it is a product's, and returns whether it did.

    Under a mode, a product's gradient uses another formula, which rounds differently and can take quadratic time.
    """
    if type(torch._C._current_autograd_node()).__name__ not in _PRODUCT_NODES:
        return False
    # Autograd restores the thread's dispatch keys after each node.
    torch._C._dispatch_tls_set_dispatch_key_excluded(torch._C.DispatchKey.Python, True)
    return True


def is_replacing_buckets() -> bool:
    """Whether DDP is rebuilding its gradient buckets, as it does in its second step. They are not the step's memory."""
    return torch.distributed.is_initialized() and any(
        frame.f_code.co_name == "_pre_forward" and frame.f_globals["__name__"] == "torch.nn.parallel.distributed"
        for frame, _ in islice(traceback.walk_stack(sys._getframe(2)), 3)
    )


def _with_lazy_conjugates(function: Any, args: Any, kwargs: Any) -> Any:
    """Calls an operator with conjugate and negative views enabled.

    Below a dispatch mode, torch would otherwise ignore such views that a kernel makes for itself.
    """
    guard, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with guard(keys.Conjugate, False), guard(keys.Negative, False):
        return function(*args, **kwargs)


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """Turns torch.compile off, since it would compile the planner's own code. Releases without stances need nothing."""
    return (
        torch.compiler.set_stance("force_eager") if hasattr(torch.compiler, "set_stance") else contextlib.nullcontext()
    )
