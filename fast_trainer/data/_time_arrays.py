"""Turns arrays of numbers or of NumPy dates into ticks."""

from collections.abc import Sequence

import numpy as np

from fast_trainer.core._errors import InputError
from fast_trainer.data._times import MILLION, MOST_TICKS, NO_TIME, Clock


def clock_for(arrays: Sequence[np.ndarray], name: str) -> Clock:
    """The one clock that holds all of a dataset's times exactly."""
    are_dates = [times.dtype.kind == "M" for times in arrays if len(times)]
    if any(are_dates):
        if not all(are_dates):
            raise InputError(f"{name} holds dates for some types and numbers for others; use one kind.")
        return Clock("date")
    known = [times[~np.isnan(times)] for times in arrays if len(times)]
    largest = max((abs(end.item()) for times in known if len(times) for end in (times.min(), times.max())), default=0)
    if largest * MILLION < MOST_TICKS:
        return Clock("number")
    if largest >= MOST_TICKS or any((times % 1).any() for times in known):
        raise InputError(f"{name} holds {largest:g}, which is too large to store exactly; use a coarser unit.")
    return Clock("number", ticks_per_unit=1)


def ticks_of(times: np.ndarray, clock: Clock) -> np.ndarray:
    """Requires a clock from `clock_for`. NaN and NaT become NO_TIME."""
    if times.dtype.kind == "M":
        # NaT is stored as the least int64, which is NO_TIME.
        return times.astype("datetime64[us]").astype(np.int64)
    if times.dtype.kind != "f":
        return times.astype(np.int64) * clock.ticks_per_unit
    fractions, wholes = np.modf(np.nan_to_num(times.astype(np.float64)))
    ticks = wholes.astype(np.int64) * clock.ticks_per_unit + np.rint(fractions * clock.ticks_per_unit).astype(np.int64)
    return np.where(np.isnan(times), NO_TIME, ticks)
