import sys
import threading
from typing import Any

from tqdm import tqdm


class _Bar(tqdm):
    """This tqdm bar starts no monitor thread."""

    # tqdm's monitor thread would outlive every bar.
    monitor_interval = 0


# tqdm's default lock is a system semaphore, which a killed rank would leak.
_Bar.set_lock(threading.RLock())


def progress_bar(description: str, total: int | None, unit: str, **options: Any) -> "tqdm[Any]":
    """Returns a bar on standard error that appears only once the work has taken a second."""
    defaults: dict[str, Any] = {"delay": 1.0, "mininterval": 0.5, "leave": False, "unit_scale": True}
    return _Bar(desc=description, total=total, unit=unit, **(defaults | options))


def note(text: str) -> None:
    """Tells the user, on standard error, of a choice that was made for them."""
    print(f"fast-trainer: {text}.", file=sys.stderr, flush=True)
