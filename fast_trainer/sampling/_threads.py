"""Runs the core's jobs on its threads, ahead of the code that consumes their results."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable
from itertools import islice
from typing import TypeVar

from fast_trainer import _native

Tag = TypeVar("Tag")
Result = TypeVar("Result")


def run_in_order(
    jobs: Iterable[tuple[Tag, _native.Job[Result]]], num_threads: int, prefetch: int
) -> Generator[tuple[Tag, Result], None, None]:
    """Yields each job's result in the order of `jobs`, with the tag that the caller gave the job.

    While the consumer holds a result, at most `prefetch` later jobs have been taken from `jobs`, which is read only in
    the consumer's thread. The threads live from the first result until the generator ends or is closed. With no
    threads, each job runs in the consumer's thread when its result is asked for.
    """
    if num_threads == 0:
        yield from ((tag, job.run()) for tag, job in jobs)
        return
    capacity = max(1, prefetch)
    queue: _native.BatchQueue[Result] = _native.BatchQueue(min(num_threads, capacity), capacity)
    remaining = iter(jobs)
    tags: deque[Tag] = deque()

    def fill(limit: int) -> None:
        for tag, job in islice(remaining, max(0, limit - len(tags))):
            queue.submit(job)
            tags.append(tag)

    try:
        while True:
            fill(capacity)
            if not tags:
                return
            # The result passes through a list, so that this frame does not keep its buffers alive.
            ready = [(tags.popleft(), queue.take())]
            fill(prefetch)
            yield ready.pop()
    finally:
        queue.close()
