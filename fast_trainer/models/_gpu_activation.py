"""Bias, ReLU and dropout as one GPU kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fast_trainer.models._gpu_fields import launch_on_packs, rows


class Gate(NamedTuple):
    """A gate is a ReLU and dropout whose key has been drawn, so that any kernel can apply it, and apply it again."""

    relu: bool = False
    dropout: float = 0.0
    key: Tensor | None = None

    def __call__(self, x: Tensor, bias: Tensor | None = None, heads: int | None = None) -> Tensor:
        """With `heads`, each head derives its own key, as in the CPU's `dense` operator."""
        return _activate(x, bias, None, heads, *self)

    def fields(self, keys_by_head: bool) -> tuple[object, ...]:
        return self.relu, self.key, keys_by_head, int(self.dropout * 2**32), 1 / (1 - self.dropout)


OPEN = Gate()


@torch.library.custom_op("fast_trainer::gpu_activate", mutates_args=())
def _activate(
    x: Tensor,
    bias: Tensor | None,
    result: Tensor | None,
    heads: int | None,
    relu: bool,
    dropout: float,
    key: Tensor | None,
) -> Tensor:
    """Given the activation's `result`, this takes a gradient x back through it."""
    out, slices, gate = x.new_empty(x.shape), heads or 1, Gate(relu, dropout, key).fields(heads is not None)
    width = x.shape[1] // slices
    fields = rows(x), rows(bias), rows(result), slices, width, gate, rows(out)
    launch_on_packs("Activate", x, len(x) * slices, width, *fields)
    return out


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, result, ctx.heads, ctx.relu, ctx.dropout, key = inputs
    ctx.save_for_backward(output if ctx.relu and result is None else result, key)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    result, key = ctx.saved_tensors
    of_x = _activate(gradient, None, result, ctx.heads, ctx.relu, ctx.dropout, key)
    return of_x, of_x.sum(0, dtype=torch.float32) if ctx.needs_input_grad[1] else None, *[None] * 5


_activate.register_autograd(_backward, setup_context=_remember)
_activate.register_fake(lambda x, *_: x.new_empty(x.shape))
