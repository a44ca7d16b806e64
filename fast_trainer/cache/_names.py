"""The cache strategies by name, and the defaults that `train` and `simulate` share."""

from collections.abc import Callable
from typing import Any

from fast_trainer.core._registry import Registry

NONE, ORACLE, LOOKAHEAD = "none", "oracle", "lookahead"
DEFAULT_CACHE, DEFAULT_SIZE, DEFAULT_WINDOW = "vip", 0.2, 32
WINDOW_HELP = "coming batches that the lookahead cache knows"

_SCORED = {
    NONE: "nothing",
    "degree": "degree",
    "halo": "halo",
    "paths": "paths",
    "random-walk": "random_walk",
    "simulation": "sampled_counts",
    "vip": "vip",
    LOOKAHEAD: "vip",
}
STRATEGIES: Registry[Callable[[Any], Any]] = Registry(
    "cache", {name: f"fast_trainer.cache._strategies:{function}" for name, function in _SCORED.items()}
)
