"""Times are int64 ticks, because float32 would merge moments that are a minute apart."""

import datetime
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import numpy as np

from fast_trainer.core._errors import InputError, shown

NO_TIME = int(np.iinfo(np.int64).min)
"""The time of what has none. It is earlier than all others, so every example sees it."""
MOST_TICKS = 2**62
"""Times lie within this distance of 0, so that the difference of two fits an int64."""
MILLION = 1_000_000
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)


@dataclass(frozen=True)
class Clock:
    """What the ticks of one dataset mean."""

    kind: Literal["date", "number"]
    ticks_per_unit: int = MILLION
    """The unit of a date is a second since 1970 in UTC. Whole numbers too large for six decimals have one tick each."""
    end: int = 0
    """The dataset's latest time, at which examples without a time of their own stand."""

    def ticks(self, time: object, name: str) -> int:
        """Reads one time as a user typed it for the option `name`."""
        text = str(time).strip()
        try:
            ticks = _date_ticks(text) if self.kind == "date" else round(Decimal(text) * self.ticks_per_unit)
        except (ValueError, ArithmeticError):
            ticks = MOST_TICKS
        if abs(ticks) >= MOST_TICKS:
            example = "dates, such as 2010-01-31 or 2010-01-31T12:00:00" if self.kind == "date" else "numbers"
            raise InputError(f"{name} is {shown(text)}, but this dataset's times are {example}.")
        return ticks

    def text(self, ticks: int) -> str:
        """Writes a time so that `ticks` reads it back exactly."""
        if ticks == NO_TIME:
            return ""
        if self.kind == "number":
            return format((Decimal(ticks) / self.ticks_per_unit).normalize(), "f")
        return (_EPOCH + ticks * _MICROSECOND).replace(tzinfo=None).isoformat().removesuffix("T00:00:00")


def _date_ticks(text: str) -> int:
    moment = datetime.datetime.fromisoformat(text)
    return (moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH) // _MICROSECOND
