"""The remote tier for rows that travel from device to device, and the choice between it and the host's."""

from collections import deque
from collections.abc import Generator
from typing import Any

import numpy as np
import torch

from fast_trainer.cache._planner import FetchPlanner
from fast_trainer.core._stages import Stages, Stopped
from fast_trainer.data._features import Features
from fast_trainer.distributed._job import Job
from fast_trainer.distributed._transfer import all_can_transfer, confirmations
from fast_trainer.features._device_exchange import DeviceExchange
from fast_trainer.features._exchange import FeatureExchange
from fast_trainer.features._remote import Located, RemoteStore
from fast_trainer.features._store import LocalStore, Read
from fast_trainer.sampling._first_hop import FirstHop
from fast_trainer.sampling._sample import Rows

# This decides the order of the collectives, so it cannot follow the depth of prefetching, in which ranks may differ.
_STARTED_AHEAD = 2

_Planner = FetchPlanner[tuple[Read, np.ndarray]]


class DeviceRemoteStore(RemoteStore):
    """A remote store whose consumer starts the transfers, so that they have one order with the model's collectives.

    Asking for batch k starts those of batch k + 2, and nothing else starts any: no thread, and no closing of a pass.
    Every copy to the device is made on a loader's thread, so the consumer only queues work.
    """

    def __init__(self, local: LocalStore, exchange: DeviceExchange, planner: _Planner, job: Job) -> None:
        super().__init__(local, exchange, planner)
        self._exchange, self._job, self._channel = exchange, job, job.channel()

    def _run(self, stages: Stages, reads: Generator[Read, None, None], count: int) -> Generator[Rows, None, None]:
        planned = self._start_planning(stages, reads)
        agreed = stages.add(self._exchange.agreed(planned, count, self._together), self.prefetch)
        # A stage of its own, so that its errors arrive at once: the one before waits for the other ranks when it ends.
        prepared = stages.add((self._located(self._exchange.prepared(one)) for one in agreed), self.prefetch)
        # As a stage, it can tell the others that the pass was closed without holding up the thread that closed it.
        confirmed = stages.add(confirmations(self._channel, count), 0)
        ahead = _STARTED_AHEAD if self.prefetch else 0
        under_way: deque[tuple[Located, list[Any]]] = deque()
        next(confirmed)
        try:
            for number in range(count + ahead):
                if self._stages is not stages:
                    raise Stopped
                if number < count:
                    self._job.note_collective()
                    located = next(prepared)
                    self._job.note_collective()
                    next(confirmed)
                    with self._local.working():
                        under_way.append((located, [transfer.start() for transfer in located.fetched.transfers]))
                if number >= ahead:
                    self._wait_for(under_way[0][1])
                    yield self._gather(under_way.popleft()[0])
        except (GeneratorExit, Stopped):
            # All ranks have started these, so they end. Their memory must not be reused before that.
            self._wait_for([handle for _, handles in under_way for handle in handles])
            raise

    def _wait_for(self, handles: list[Any]) -> None:
        with self._local.working():
            for handle in handles:
                handle.wait()


def with_remote_rows(
    local: LocalStore,
    device: torch.device | None,
    features: Features,
    job: Job,
    first_hop: FirstHop | None,
    planner: _Planner,
) -> RemoteStore:
    """Wraps a store that gathers on `device`, or with None on the host. All ranks must make the call.

    Rows travel between devices only if all ranks gather on one.
    """
    if all_can_transfer(job, device) and device is not None:
        return DeviceRemoteStore(local, DeviceExchange(features, job, first_hop, local, device), planner, job)
    return RemoteStore(local, FeatureExchange(features, job, first_hop, local.prefetch), planner)
