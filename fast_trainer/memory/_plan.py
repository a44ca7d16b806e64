"""A plan, and how it is shown."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fast_trainer.core._files import PathLike
from fast_trainer.core._plots import new_plot
from fast_trainer.core._sizes import binary_size
from fast_trainer.memory._simulation import Schedule
from fast_trainer.memory._trace import Trace


class Release(NamedTuple):
    made_by: str
    size: int
    is_swapped: bool
    least_scale: float
    """A batch that is smaller than this, relative to the traced one, has room for the value."""
    released_before: int
    used_before: int | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    peak: int
    unplanned_peak: int
    _trace: Trace
    _limit: int
    _schedule: Schedule
    _releases: dict[int, Release]
    _replays: int
    _seconds: tuple[float, float]
    """Without the plan and with it; likewise the levels."""
    _levels: tuple[list[int], list[int]]

    def __repr__(self) -> str:
        unplanned, planned = self._seconds
        lines = [
            f"Peak {binary_size(self.peak)}, unplanned {binary_size(self.unplanned_peak)}. "
            f"{self._replays:,} replays for {len(self._trace.operators):,} operators; "
            f"{planned / unplanned if unplanned else 1:.2f} times the unplanned time."
        ]
        if self._releases:
            lines.append(f"{'action':<10}{'size':>12}{'from':>8}{'until':>8}  made by")
        for release in sorted(self._releases.values(), key=lambda release: release.released_before):
            action, until = "swap" if release.is_swapped else "recompute", release.used_before or "-"
            lines.append(
                f"{action:<10}{binary_size(release.size):>12}{release.released_before:>8}{until:>8}  {release.made_by}"
            )
        return "\n".join(lines)

    def plot(self, path: PathLike) -> None:
        """Draws the memory at each operator, with the plan and without it, to a .png, .svg or .pdf file."""
        with new_plot(Path(path)) as axes:
            for label, levels in zip(("unplanned", "planned"), self._levels, strict=True):
                axes.plot([level / 2**20 for level in levels], label=label)
            if self._releases:
                axes.axhline(self._limit / 2**20, color="grey", linestyle="--", label="limit")
            axes.set(xlabel="operator", ylabel="MiB", ylim=(0, None))
            axes.legend(frameon=False)
