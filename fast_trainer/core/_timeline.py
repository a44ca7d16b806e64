"""What each thread did and when, in the trace event format that Perfetto reads."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fast_trainer.core._files import write_text

_MOST_SPANS = 200_000
_WALL_CLOCK_LEAD = time.time() - time.perf_counter()


class Span(NamedTuple):
    """A span is one timed piece of work. Its track is the row of the timeline on which it is drawn."""

    track: str
    name: str
    start: float
    """The start is wall-clock time, so that the spans of different machines line up."""
    seconds: float


_recordings: list[list[Span]] = []


@contextlib.contextmanager
def recording(is_on: bool) -> Iterator[list[Span]]:
    """Yields a list that collects the spans recorded within the body. It stays empty unless `is_on`."""
    spans: list[Span] = []
    if is_on:
        _recordings.append(spans)
    try:
        yield spans
    finally:
        if is_on:
            _recordings.pop()


def is_recording() -> bool:
    return bool(_recordings)


def record_span(name: str, started: float, track: str = "step") -> float:
    """Records a span from `started`, a reading of `time.perf_counter`, until now, and returns its seconds.

    Spans on the same track must nest or follow each other.
    """
    seconds = time.perf_counter() - started
    for spans in _recordings:
        if len(spans) < _MOST_SPANS:
            spans.append(Span(track, name, started + _WALL_CLOCK_LEAD, seconds))
    return seconds


@contextlib.contextmanager
def span(name: str, track: str = "step") -> Iterator[None]:
    """Records the body as a span."""
    started = time.perf_counter()
    yield
    record_span(name, started, track)


def write_timeline(path: Path, by_rank: list[list[Span]]) -> None:
    origin = min((each.start for spans in by_rank for each in spans), default=0.0)
    events: list[dict[str, Any]] = []
    for rank, spans in enumerate(by_rank):
        tracks = {name: number for number, name in enumerate(dict.fromkeys(["step", *(s.track for s in spans)]), 1)}
        events.append({"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}})
        for name, number in tracks.items():
            events.append({"ph": "M", "name": "thread_name", "pid": rank + 1, "tid": number, "args": {"name": name}})
        for track, name, start, seconds in spans:
            times = {"ts": round(1e6 * (start - origin), 1), "dur": round(1e6 * seconds, 1)}
            events.append({"ph": "X", "name": name, "pid": rank + 1, "tid": tracks[track], **times})
    write_text(path, json.dumps({"format_version": 1, "displayTimeUnit": "ms", "traceEvents": events}))
