"""Returns freed memory to the system when needed. Freed tensors otherwise stay in the heap and in our pool."""

import ctypes

import psutil

from fast_trainer.core._workspace import WORKSPACE

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


def give_back_freed_memory() -> None:
    WORKSPACE.release()
    _malloc_trim(0)


def _private_bytes() -> int:
    usage = psutil.Process().memory_info()
    return usage.rss - getattr(usage, "shared", 0)


class Residency:
    """This tracks freed memory that is still resident, and releases it before an allocation would pass the limit.

    It lasts over all of a planner's steps, so that what one step leaves in the pools counts for the next.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._others: int | None = None
        """The resident bytes that are neither the step's tensors nor freed ones."""
        self._headroom = 0

    def begin_step(self) -> None:
        self._headroom = 0
        if self._others is None:
            give_back_freed_memory()
            self._others = _private_bytes()

    def allocating(self, used: int, more: int) -> None:
        # Count the allocation twice, in case the estimate is low.
        self._headroom -= 2 * more
        if self._headroom >= 0 or self._others is None:
            return
        freed = _private_bytes() - used - self._others
        if freed > self._limit // 200 and used + freed + more > self._limit:
            give_back_freed_memory()
            self._others, freed = _private_bytes() - used, 0
        elif freed < 0:
            self._others, freed = self._others + freed, 0
        self._headroom = max(self._limit - used - freed - more, self._limit // 200)
