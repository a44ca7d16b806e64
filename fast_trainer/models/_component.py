from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._files import PathLike
from fast_trainer.core._tensor_files import load_tensors, load_weights, uncompiled_name
from fast_trainer.models._streams import Stream

Declaration = Mapping[str, Stream] | Sequence[str] | str


class Component(nn.Module):
    """A component wraps a module, and names the streams that it takes as arguments and those that it returns.

    Args:
        reads, adds: Streams by name, or just names; by default the module's attributes of these names.
        rename: The pipeline's names for some of those streams.
        frozen: Keep the weights, and stay in evaluation mode.
        load: A run folder to take the weights from: those of its model, or of its component `load_name`.
    """

    def __init__(
        self,
        module: nn.Module,
        reads: Declaration | None = None,
        adds: Declaration | None = None,
        *,
        rename: Mapping[str, str] | None = None,
        frozen: bool = False,
        load: PathLike | None = None,
        load_name: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise InputError(f"A component wraps a torch.nn.Module, not {type(module).__name__}.")
        self.module, self._is_frozen, rename = module, frozen, rename or {}
        read, added = _declared(module, "reads", reads), _declared(module, "adds", adds)
        if unknown := [name for name in rename if name not in read and name not in added]:
            raise InputError(f"{type(module).__name__} has no stream {shown(unknown[0])} to rename.")
        self._own_adds = list(added)
        self._reads = [(rename.get(name, name), stream) for name, stream in read.items()]
        self._adds = [(rename.get(name, name), stream) for name, stream in added.items()]
        if load is not None:
            load_weights(module, _earlier_weights(Path(load), load_name), f"The weights in {load}")
        if frozen:
            if any(map(nn.parameter.is_lazy, module.parameters())):
                raise InputError(
                    f"{type(module).__name__} has no weights yet to freeze; load some, or declare its input's width."
                )
            module.requires_grad_(False).eval()
        self._start = {name: t.clone() for name, t in module.state_dict().items()} if frozen or load else None

    def forward(self, *values: Any) -> Sequence[Any]:
        """Calls the module, and returns a value for each stream that the component adds."""
        result, names = self.module(*values), self._own_adds
        if isinstance(result, Mapping) and all(name in result for name in names):
            return [result[name] for name in names]
        if len(names) == 1:
            return [result]
        if not isinstance(result, tuple | list) or len(result) != len(names):
            raise InputError(f"{type(self.module).__name__} must return a value for each of {', '.join(names)}.")
        return result

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self._is_frozen)


def restore_given_weights(component: Component) -> None:
    """Puts back the weights that a frozen or loaded component started with, after a reset has drawn new ones."""
    if component._start is not None:
        component.module.load_state_dict(component._start)


def _declared(module: nn.Module, what: str, given: Declaration | None) -> dict[str, Stream]:
    given = getattr(module, what, None) if given is None else given
    if given is None:
        raise InputError(f"{type(module).__name__} does not say which streams it {what}; give `{what}`.")
    names = [given] if isinstance(given, str) else given
    streams = dict(given) if isinstance(given, Mapping) else dict.fromkeys(names, Stream())
    if not all(isinstance(name, str) and isinstance(stream, Stream) for name, stream in streams.items()):
        raise InputError(f"`{what}` is {shown(given)}, but must list names, or map them to Streams.")
    return streams


def _earlier_weights(run: Path, name: str | None) -> dict[str, Tensor]:
    path = run / "model.safetensors"
    if not path.is_file():
        raise InputError(f"{run} has no {path.name} to load a component from.")
    stored = {uncompiled_name(key): tensor for key, tensor in load_tensors(path)[0].items()}
    weights = {key: tensor for key, tensor in stored.items() if not key.startswith("_")}
    names = sorted({key.split(".")[1] for key in weights if key.startswith("components.")})
    if not names:
        return weights
    if name not in names:
        raise InputError(
            f"{run} holds a pipeline, whose components with weights are {', '.join(names)}; set load_name."
        )
    prefix = f"components.{name}.module."
    return {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}


def as_declared(value: Any) -> Any:
    """Returns a value to check against its declaration. A float that autocast has narrowed fits any declared type."""
    is_narrowed = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return Stream(value.shape) if is_narrowed and torch.is_autocast_enabled(value.device.type) else value
