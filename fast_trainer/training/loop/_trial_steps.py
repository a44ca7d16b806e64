"""Tools for trying a step out: undoing it, switching dropout off, and comparing two results."""

import contextlib
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fast_trainer.core._capture import NotCapturable

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout}


class ModelState:
    """What a model holds in Python: its modules' attributes, and its tensors' addresses. A graph freezes those."""

    def __init__(self, model: nn.Module) -> None:
        tables = (table for m in model.modules() for table in (vars(m), m._parameters, m._buffers))
        self._tables: list[tuple[Any, dict[str, Any]]] = [(table, dict(table)) for table in tables]
        self._facts = [{name: _fact(value) for name, value in table.items()} for table, _ in self._tables]

    def first_change(self) -> str | None:
        """The name of an attribute that has changed since this was made."""
        for (table, _), facts in zip(self._tables, self._facts, strict=True):
            for name in table.keys() | facts.keys():
                if name not in table or name not in facts or _fact(table[name]) != facts[name]:
                    return name
        return None

    def restore(self) -> None:
        for table, values in self._tables:
            table.clear()
            table.update(values)


def _fact(value: object) -> object:
    if isinstance(value, Tensor):
        has_address = value.layout == torch.strided and not nn.parameter.is_lazy(value)
        return id(value), value.requires_grad, has_address and value.data_ptr()
    if isinstance(value, int | float | str):
        return repr(value)
    return id(value), len(value) if isinstance(value, list | dict | set) else None


@contextlib.contextmanager
def undone(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Afterwards, the model and the optimizer are as before. Optimizer state that is new stays, as zeros.

    Raises NotCapturable if the work changed the model in Python, or drew from Python's or NumPy's generator.
    """

    def tensors() -> list[Tensor]:
        moments = (value for state in optimizer.state.values() for value in state.values())
        return [*model.parameters(), *model.buffers(), *moments]

    state, generators = ModelState(model), _generators()
    saved = {id(tensor): (tensor, tensor.detach().clone()) for tensor in tensors()}
    try:
        yield
        if (name := state.first_change()) is not None:
            raise NotCapturable(f"its forward pass changes the attribute {name}")
        if _generators() != generators:
            raise NotCapturable("it draws random numbers from Python or NumPy")
    finally:
        state.restore()
        for tensor in tensors():
            tensor.data.copy_(saved[id(tensor)][1]) if id(tensor) in saved else tensor.data.zero_()


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class WithoutDropout(TorchFunctionMode):
    """Switches torch's dropout off, whose mask depends on a tensor's shape and so on the padding. Ours does not."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return args[0] if func in _DROPOUTS else func(*args, **(kwargs or {}))


def agree(found: Sequence[Tensor | None], expected: Sequence[Tensor | None], tolerance: float) -> bool:
    """Compares a step's totals, which come first, and its gradients. A tiny gradient may be all rounding."""
    if [tensor is None for tensor in found] != [tensor is None for tensor in expected]:
        return False
    pairs = [(a.double(), b.double()) for a, b in zip(found, expected, strict=True) if a is not None and b is not None]
    errors, sizes = torch.stack([torch.stack([(a - b).norm(), b.norm()]) for a, b in pairs]).cpu().T
    return bool((errors <= tolerance * (sizes + 0.01 * sizes[1:].norm())).all())
