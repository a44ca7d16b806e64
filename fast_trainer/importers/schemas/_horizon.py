import numpy as np

from fast_trainer.data._examples import Examples
from fast_trainer.data._times import Clock
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.schemas._node_type import NodeType
from fast_trainer.importers.schemas._splitting import split_starts


class Horizon:
    """The horizon says which rows training may see: those up to its last example, and all that have no time."""

    def __init__(self, examples: Examples, types: dict[str, NodeType], clock: Clock | None, job: ImportJob) -> None:
        self._last_time: int | None = None
        if examples.times is not None and len(rows := examples.labelled("train")):
            self._last_time = int(examples.times[rows].max())
        elif job.config.split_times is not None:
            self._last_time = split_starts(clock, job)[0] - 1
        self.nodes = {name: self.covers(nodes.times(clock), len(nodes.index)) for name, nodes in types.items()}
        """A mask of each type's nodes."""

    def covers(self, times: np.ndarray | None, count: int) -> np.ndarray:
        return np.ones(count, bool) if self._last_time is None or times is None else times <= self._last_time
