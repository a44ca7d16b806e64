from dataclasses import dataclass
from typing import Any

from fast_trainer.cache._directory import Directory
from fast_trainer.cache._names import LOOKAHEAD, NONE, check_strategy, window_length
from fast_trainer.cache._ranking import capacity_of, ranking_of
from fast_trainer.core._options import not_negative
from fast_trainer.sampling._workload import Workload


@dataclass(frozen=True)
class CacheChoice:
    name: str
    size: float
    window: int

    def __post_init__(self) -> None:
        check_strategy(self.name)
        not_negative("cache_size", self.size)
        window_length("cache_window", self.window)

    def directory(self, workload: Workload) -> Directory[Any]:
        capacity = capacity_of(self.size, workload)
        ranking = ranking_of(self.name if capacity else NONE, workload)
        return Directory(workload.owners, workload.rank, ranking, capacity, self.window * (self.name == LOOKAHEAD))
