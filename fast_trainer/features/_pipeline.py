"""Generators that run ahead of their consumers, each on a thread."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")
_LAST_SECONDS = 5.0


class Stopped(Exception):
    """The pipeline was closed while a stage waited for its input."""


@dataclass
class _Queue:
    room: int
    items: deque[Any] = field(default_factory=deque)
    end: BaseException | None = None


class Pipeline:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_stopped = False
        self._threads: list[threading.Thread] = []
        _LIVE.add(self)

    def stage(self, items: Generator[T, None, None], depth: int) -> Iterator[T]:
        """Keeps up to `depth` items ready. With 0, each is made when it is asked for."""
        queue = _Queue(depth)
        self._threads.append(threading.Thread(target=self._fill, args=(items, queue), name="ft-stage", daemon=True))
        self._threads[-1].start()
        return iter(lambda: self._take(queue), None)

    def close(self, patience: float | None) -> None:
        """A stage may need other ranks to finish. With `patience`, it is left to do so by itself."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        started = time.monotonic()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(None if patience is None else max(0, started + patience - time.monotonic()))

    def _fill(self, items: Generator[Any, None, None], queue: _Queue) -> None:
        try:
            with closing(items):
                # The first item is made in any case: a generator that never started cannot clean up.
                while self._put(queue, next(items)):
                    pass
        except BaseException as end:
            with self._changed:
                queue.end = end
                self._changed.notify_all()

    def _put(self, queue: _Queue, item: Any) -> bool:
        """Waits for room for the next item."""
        with self._changed:
            queue.items.append(item)
            del item
            queue.room -= 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_stopped or queue.room > 0)
            return not self._is_stopped

    def _take(self, queue: _Queue) -> Any:
        with self._changed:
            queue.room += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_stopped or queue.items or queue.end)
            if self._is_stopped:
                raise Stopped
            if queue.items:
                return queue.items.popleft()
            assert queue.end is not None
            raise queue.end


_LIVE: WeakSet[Pipeline] = WeakSet()


@atexit.register
def _close_all() -> None:
    """A thread that returns from native code while Python shuts down aborts the process."""
    for patience in (0, _LAST_SECONDS):
        for pipeline in list(_LIVE):
            pipeline.close(patience)
