from typing import Any

from tqdm import tqdm


def progress_bar(description: str, total: int | None, unit: str, **options: Any) -> "tqdm[Any]":
    """A bar on standard error that appears only once the work has taken a second."""
    defaults: dict[str, Any] = {"delay": 1.0, "mininterval": 0.5, "leave": False, "unit_scale": True}
    return tqdm(desc=description, total=total, unit=unit, **(defaults | options))


# tqdm's monitor thread would outlive every bar.
tqdm.monitor_interval = 0
