"""What a component says about a stream, and whether two such statements agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fast_trainer.core._errors import InputError, shown

NODES, SEEDS = "nodes", "seeds"


@dataclass(frozen=True)
class Stream:
    """A stream declares the shape and type of one named value in a batch.

    None leaves the shape, an axis or the type open. A named axis fits any size, but no other name.
    """

    shape: Sequence[int | str | None] | None = None
    dtype: torch.dtype | type | None = None
    description: str = ""

    def __post_init__(self) -> None:
        if self.shape is not None:
            is_list = isinstance(self.shape, Sequence) and not isinstance(self.shape, str)
            if not is_list or not all(isinstance(axis, int | str | None) for axis in self.shape):
                raise InputError(f"The shape {shown(self.shape)} must list sizes, names or None, such as [None, 64].")
            object.__setattr__(self, "shape", tuple(None if axis == -1 else axis for axis in self.shape))
        if not isinstance(self.dtype, torch.dtype | type | None):
            raise InputError(f"The type {shown(self.dtype)} must be a torch dtype or a class.")

    def __str__(self) -> str:
        dtype = getattr(self.dtype, "__name__", str(self.dtype or "any type").removeprefix("torch."))
        axes = "" if self.shape is None else f" [{', '.join('any' if a is None else str(a) for a in self.shape)}]"
        return dtype + axes + (f" ({self.description})" if self.description else "")


def stream_of(value: Any, first_axis: str | None = None) -> Stream:
    if isinstance(value, Stream):
        return value
    if isinstance(value, torch.Tensor):
        return Stream((first_axis, *value.shape[1:])[: value.ndim], value.dtype)
    return Stream(None, type(value))


def streams_of(batch: Mapping[str, Any]) -> dict[str, Stream]:
    per_node = ("n_id", "x") if "blocks" in batch else ()
    return {name: stream_of(value, NODES if name in per_node else None) for name, value in batch.items()}


def fits(given: Stream, wanted: Stream) -> bool:
    return _types_fit(given.dtype, wanted.dtype) and (
        given.shape is None
        or wanted.shape is None
        or (len(given.shape) == len(wanted.shape) and all(map(_axes_fit, given.shape, wanted.shape)))
    )


def _types_fit(given: torch.dtype | type | None, wanted: torch.dtype | type | None) -> bool:
    if isinstance(wanted, type) and given is not None:
        return issubclass(given if isinstance(given, type) else torch.Tensor, wanted)
    return given in (None, torch.Tensor, wanted) or wanted is None


def _axes_fit(given: int | str | None, wanted: int | str | None) -> bool:
    return given == wanted or type(given) is not type(wanted)
