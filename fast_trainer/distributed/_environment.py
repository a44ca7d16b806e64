"""Reads the environment variables that a launcher such as torchrun sets. This module imports no torch."""

import contextlib
import math
import os
from collections.abc import Callable
from typing import Any

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._options import number

DEFAULT_TIMEOUT = 600.0
NPROC_HELP = "ranks to start on this machine; under torchrun, that job is joined instead"
TIMEOUT_HELP = "how long ranks wait for each other before the job ends"
timeout_seconds = number("from 1 to 1,000,000 seconds", lambda value: 1 <= value <= 1e6)

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def _number(name: str, default: int = 0) -> int:
    written = os.environ.get(name, "").strip() or str(default)
    if not written.isdecimal():
        raise InputError(f"The variable {name} is {shown(written)}, but must be a whole number.")
    return int(written)


def names_a_job() -> bool:
    """Whether the environment describes a job of several ranks.

    An incomplete set of variables is refused, since each process would train alone into the same folder.
    """
    if "RANK" not in os.environ or _number("WORLD_SIZE", 1) == 1:
        return False
    if missing := [name for name in _VARIABLES if not os.environ.get(name)]:
        raise InputError(f"RANK and WORLD_SIZE are set, but {missing[0]} is not; set all of {', '.join(_VARIABLES)}.")
    if _number("RANK") >= _number("WORLD_SIZE") or not 0 < _number("MASTER_PORT") < 65536:
        raise InputError("RANK must be below WORLD_SIZE, and MASTER_PORT from 1 to 65535.")
    return True


def local_rank(rank: int) -> int:
    return _number("LOCAL_RANK", rank)


def restarted_job_began(gather: Callable[[Any], list[Any]]) -> float | None:
    """Returns the time at which torchrun started if it has restarted this job, and otherwise None.

    Only the machine that failed counts a restart, so the ranks compare their counts.
    """
    under_torchrun = "TORCHELASTIC_RESTART_COUNT" in os.environ
    counts, times = zip(
        *gather((_number("TORCHELASTIC_RESTART_COUNT"), _launcher_began() if under_torchrun else math.inf)), strict=True
    )
    return min(times) if any(counts) else None


def _launcher_began() -> float:
    import psutil

    with contextlib.suppress(psutil.Error):
        for process in psutil.Process().parents():
            if "TORCHELASTIC_RESTART_COUNT" not in process.environ():
                return process.create_time()
    return 0.0
