import atexit
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")
_LAST_SECONDS = 5.0


class Stopped(Exception):
    """The stages were closed while one of them waited for its input."""


@dataclass
class _Queue(Generic[T]):
    """The items that a stage has made, and how many more it may make."""

    room: int
    items: deque[T] = field(default_factory=deque)
    end: BaseException | None = None


class Stages:
    """The generators of one pass, each of which runs ahead of its consumer on a thread of its own."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_stopped = False
        self._threads: list[threading.Thread] = []
        _LIVE.add(self)

    def add(self, items: Generator[T, None, None], depth: int) -> Iterator[T]:
        """Keeps up to `depth` items ready. With 0, each is made when it is asked for."""
        queue = _Queue[T](depth)
        self._threads.append(threading.Thread(target=self._fill, args=(items, queue), name="ft-stage", daemon=True))
        self._threads[-1].start()
        return iter(lambda: self._take(queue), None)

    def close(self, patience: float | None) -> None:
        """Stops the stages. One may need other ranks to finish, so after `patience` seconds it is left running."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        started = time.monotonic()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(None if patience is None else max(0, started + patience - time.monotonic()))

    def _fill(self, items: Generator[T, None, None], queue: _Queue[T]) -> None:
        try:
            with closing(items):
                # The first item is made in any case: a generator that never started cannot clean up.
                while self._put(queue, next(items)):
                    pass
        except BaseException as end:
            with self._changed:
                queue.end = end
                self._changed.notify_all()

    def _put(self, queue: _Queue[T], item: T) -> bool:
        """Waits for room for the next item."""
        with self._changed:
            queue.items.append(item)
            del item
            queue.room -= 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_stopped or queue.room > 0)
            return not self._is_stopped

    def _take(self, queue: _Queue[T]) -> T:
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


_LIVE: WeakSet[Stages] = WeakSet()


@atexit.register
def _close_all() -> None:
    """A thread that returns from native code while Python shuts down aborts the process."""
    for patience in (0, _LAST_SECONDS):
        for stages in list(_LIVE):
            stages.close(patience)
