import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fast_trainer.core._errors import InputError
from fast_trainer.core._files import staged_file

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@contextlib.contextmanager
def new_plot(path: Path) -> Iterator[Any]:
    """Yields matplotlib axes to draw on, and then saves the figure to `path`."""
    from matplotlib.figure import Figure

    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"{path} must end in one of {', '.join(PLOT_SUFFIXES)}.")
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.grid(alpha=0.3)
    yield axes
    with staged_file(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=150)
