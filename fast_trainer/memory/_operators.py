"""What must be known about an operator to count its memory and to replay it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

_REPLAYABLE_NAMESPACES = ("aten", "fast_trainer")
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional")
_RESIZING = {"resize_", "resize_as_", "_resize_output_"}
_FILLING = {"bernoulli_", "copy_", "exponential_", "fill_", "normal_", "random_", "uniform_", "zero_"}
# Their schemas do not say that they update the running statistics.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_STATISTICS_UPDATES = {"batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"}
# In inference mode, these reach the dispatch mode without being decomposed.
_STATISTICS_UPDATES |= {"batch_norm", "instance_norm", "_batch_norm_impl_index"}
# These draw dropout from a state of their own. The last four reach the dispatch mode only in inference mode.
_RECURRENT = {"_cudnn_rnn", "miopen_rnn", "lstm", "gru", "rnn_relu", "rnn_tanh"}
_BLANKS = {"zeros", "ones", "full", "clone"}


@dataclass(frozen=True, slots=True)
class Facts:
    """These facts about an operator come from its schema, its tags and the lists above."""

    name: str
    is_view: bool
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that it writes."""
    is_pure: bool
    """Running it again gives the same results, and running it on shapes alone is harmless."""
    is_replayable: bool
    resizes: bool
    """The operator may enlarge the storages that it writes."""
    fills: bool
    """The operator does not read what it overwrites."""
    is_blank: bool
    """The result may be a buffer that compiled code fills unseen, when gradients are off as in an autograd function."""
    is_batch_norm: bool
    is_random: bool
    is_pointwise: bool
    allocates: bool
    takes_device: bool


@cache
def facts_of(function: Any) -> Facts:
    schema, tags = function._schema, function.tags
    namespace, name = schema.name.split("::")
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or namespace in _COLLECTIVE_NAMESPACES
        or (name in _STATISTICS_UPDATES and argument.name.startswith("running_"))
    )
    is_pure = namespace in _REPLAYABLE_NAMESPACES
    resizes = name in _RESIZING or any(schema.arguments[position].kwarg_only for position, _ in written)
    return Facts(
        name=name,
        is_view=function.is_view or (torch.Tag.inplace_view in tags and not resizes),
        written=written,
        is_pure=is_pure,
        is_replayable=is_pure and not (resizes or "empty" in name or name in _STATISTICS_UPDATES | _RECURRENT),
        resizes=resizes,
        fills=name in _FILLING,
        is_blank=name.removeprefix("new_").removesuffix("_like") in _BLANKS or name in ("zero_", "fill_"),
        is_batch_norm=name in _BATCH_NORMS,
        is_random=torch.Tag.nondeterministic_seeded in tags,
        is_pointwise=torch.Tag.pointwise in tags,
        allocates=any(result.alias_info is None and "Tensor" in str(result.type) for result in schema.returns),
        takes_device=any(argument.name == "device" and argument.kwarg_only for argument in schema.arguments),
    )
