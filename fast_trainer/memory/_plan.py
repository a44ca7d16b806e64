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
    """A release is a plan's decision to evict one saved value after its last forward use."""

    made_by: str
    size: int
    is_swapped: bool
    least_scale: float
    """The release is skipped for a batch smaller than this, relative to the traced one, since the value then fits."""
    released_before: int
    used_before: int | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """A plan says which saved tensors a step recomputes or swaps, and what peak memory is expected."""

    peak: int
    unplanned_peak: int
    _trace: Trace
    _limit: int
    _schedule: Schedule
    _releases: dict[int, Release]
    _replays: int
    _seconds: tuple[float, float]
    """The step's time without the plan and with it. `_levels` pairs the memory at each operator in the same way."""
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
