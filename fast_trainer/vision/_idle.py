"""The gaps in which a rank only waits for others, and a job that fills them."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fast_trainer.core._errors import InputError
from fast_trainer.core._options import not_negative
from fast_trainer.core._timeline import span
from fast_trainer.training.loop._torch_state import forked_rng

_SHORTEST_GAP = 0.001
_REMEMBERED_STEPS = 5
_NO_WAIT = 0.0002
_BACK_OFF, _CAUTION = 0.8, 1.25


class IdleGaps:
    """This times a rank's waits for other ranks, and offers each expected gap to the listeners.

    Every step has the same waits, so a wait is expected to last as long as its shortest time in the last few steps.
    """

    def __init__(self, listeners: Sequence[Callable[[float], Any]], device: torch.device) -> None:
        self._listeners, self._device, self._batch_size, self._number = listeners, device, 0, 0
        self._lengths: defaultdict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED_STEPS))
        # Waits happen inside autograd's calls. Listeners run on their own thread, free of autograd's thread state.
        self._thread = ThreadPoolExecutor(1, "ft-idle", torch.set_num_threads, (torch.get_num_threads(),))

    def begin_step(self, batch_size: int) -> None:
        self._batch_size, self._number = batch_size, 0

    def wait(self, finish: Callable[[], Any]) -> None:
        with span("wait for ranks", "ranks"):
            self._fill(finish) if self._listeners else finish()

    def _fill(self, finish: Callable[[], Any]) -> None:
        self._number += 1
        lengths = self._lengths[self._batch_size, self._number]
        started, expected = self._now(), min(lengths, default=0.0)
        if expected >= _SHORTEST_GAP:
            with span("on_idle", "ranks"):
                self._thread.submit(self._tell, started + expected).result()
        back = time.perf_counter()
        finish()
        ended = self._now()
        # If nothing was left to wait for, the listeners overran the gap, so expect a shorter one next time.
        lengths.append(ended - started if ended - back > _NO_WAIT else _BACK_OFF * min(ended - started, expected))

    def _tell(self, end: float) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        # The GPU's autograd thread may be the one that is waiting, so a listener's backward pass must not need it.
        with forked_rng(self._device), torch.autograd.set_multithreading_enabled(False):
            for listener in self._listeners:
                if (left := end - time.perf_counter()) > 0:
                    listener(left)

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return time.perf_counter()


class BackgroundJob:
    """A background job is a callback that calls `step` in a rank's idle gaps, whenever one more call fits.

    Without `seconds`, it first calls `step` twice to learn how long a call takes. `steps` counts the calls in gaps.
    """

    def __init__(self, step: Callable[[], Any], seconds: float | None = None) -> None:
        if not callable(step):
            raise InputError(f"A background job's step must be a function, not {type(step).__name__}.")
        self.steps, self._step = 0, step
        if seconds is None:
            seconds = min(self._timed_step(), self._timed_step())
        self._lengths = deque([not_negative("seconds", seconds)], maxlen=_REMEMBERED_STEPS)

    def on_idle(self, seconds: float) -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() + _CAUTION * statistics.median_low(self._lengths) <= end:
            self._lengths.append(self._timed_step())
            self.steps += 1

    def _timed_step(self) -> float:
        started = time.perf_counter()
        self._step()
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        return time.perf_counter() - started
