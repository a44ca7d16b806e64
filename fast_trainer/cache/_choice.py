from dataclasses import dataclass
from typing import Any

from fast_trainer.cache._names import (
    DEFAULT_CACHE,
    DEFAULT_SIZE,
    DEFAULT_WINDOW,
    LOOKAHEAD,
    NONE,
    check_strategy,
    window_length,
)
from fast_trainer.cache._planner import FetchPlanner
from fast_trainer.cache._ranking import capacity_of, ranking_of
from fast_trainer.core._options import not_negative
from fast_trainer.sampling._workload import Workload


@dataclass(frozen=True)
class CacheChoice:
    """A loader's cache options."""

    name: str = DEFAULT_CACHE
    size: float = DEFAULT_SIZE
    window: int = DEFAULT_WINDOW

    def __post_init__(self) -> None:
        check_strategy(self.name)
        not_negative("cache_size", self.size)
        window_length("cache_window", self.window)

    def planner(self, workload: Workload) -> FetchPlanner[Any]:
        capacity = capacity_of(self.size, workload.data.nodes.count, workload.num_ranks)
        ranking = ranking_of(self.name if capacity else NONE, workload)
        return FetchPlanner(workload.owners, workload.rank, ranking, capacity, self.window * (self.name == LOOKAHEAD))
