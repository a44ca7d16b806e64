import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def handling(number: signal.Signals, action: Callable[[], Any] | None) -> Iterator[None]:
    """Calls `action` whenever the signal arrives within the body, or ignores the signal if `action` is None.

    It does nothing outside the main thread, where Python cannot set handlers.
    """
    previous = signal.getsignal(number)
    if previous is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(number, signal.SIG_IGN if action is None else lambda *_: action())
    try:
        yield
    finally:
        signal.signal(number, previous)
