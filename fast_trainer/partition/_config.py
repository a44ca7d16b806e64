from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fast_trainer.core._errors import InputError
from fast_trainer.core._options import check_options, option, random_seed, text, whole
from fast_trainer.core._registry import Registry
from fast_trainer.sampling._fanouts import Fanouts, checked_fanouts

STRATEGIES: Registry[Callable[[Any], Any]] = Registry(
    "partition strategy",
    {
        "multilevel": "fast_trainer.partition._multilevel:multilevel",
        "streaming": "fast_trainer.partition._flat:streaming",
        "random": "fast_trainer.partition._flat:at_random",
    },
)


@dataclass(frozen=True, kw_only=True)
class PartitionConfig:
    """These are the options of the `partition` command."""

    strategy: str | None = option(
        None, f"{', '.join(STRATEGIES.names())}, file.py:function or module:function (default: multilevel)", text
    )
    assignment: str | None = option(None, "take each node's part from this table or .npy file", text, "FILE")
    encoding: str | None = option(None, "of that table (default: UTF-8, UTF-16 or Windows-1252)", text, "NAME")
    seed: int = option(0, "for the strategy", random_seed)
    fanouts: Fanouts | None = option(  # noqa: RUF009
        None, "of the training to order nodes for (default: as train)", checked_fanouts
    )
    batch_size: int | None = option(None, "of the training to order nodes for (default: as train)", whole(1))

    def __post_init__(self) -> None:
        check_options(self)
        if self.strategy is not None and self.assignment is not None:
            raise InputError("--strategy and --assignment both say where nodes go; give one of them.")
