from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_OPTIONAL_STREAMS = ("x", "y")


class Batch(Mapping[str, Any]):
    """Named streams, read as `batch["x"]` or `batch.x`.

    `batch.x` and `batch.y` are None in a batch without features or labels.
    """

    __slots__ = ("_streams",)

    def __init__(self, **streams: Any) -> None:
        self._streams = streams

    def __getitem__(self, name: str) -> Any:
        return self._streams[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._streams)

    def __len__(self) -> int:
        return len(self._streams)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._streams or name in _OPTIONAL_STREAMS:
            return self._streams.get(name)
        raise AttributeError(f"The batch has no stream {name!r}; it has {', '.join(self._streams)}.")

    def __repr__(self) -> str:
        described = (
            f"{name}={list(value.shape) if isinstance(value, torch.Tensor) else value}"
            for name, value in self._streams.items()
        )
        return f"Batch({', '.join(described)})"

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        """A batch whose tensors, also those in lists, dicts and blocks, are on `device`."""
        return map_tensors(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of a nested value with `change` applied to each tensor in it."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if hasattr(value, "_map_tensors"):
        return value._map_tensors(change)
    if isinstance(value, Mapping):
        mapped = {name: map_tensors(item, change) for name, item in value.items()}
        return Batch(**mapped) if isinstance(value, Batch) else mapped
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
