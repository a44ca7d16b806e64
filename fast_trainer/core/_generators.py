from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")


def mapped(function: Callable[[T], U], items: Generator[T, None, None]) -> Generator[U, None, None]:
    """Like `map`, but closing it closes `items`. It keeps no item, so pooled buffers return as early as they can."""
    with closing(items):
        yield from map(function, items)
