"""Why a job ends. The first rank to know posts a verdict in the job's store, and the others follow it."""

import json
import re
import signal
import traceback
from typing import Any, NamedTuple

from fast_trainer.core._errors import InputError, TrainingError
from fast_trainer.distributed._exchange import PeerError

FAILED, BAD_INPUT = 1, 2
_KEY = "verdict"
_TRANSPORT = re.compile(
    r"gloo/transport|Gloo connect|pair closure|Connection (closed|reset)|Timed out waiting|Socket Timeout|wait timeout",
    re.IGNORECASE,
)


class Verdict(NamedTuple):
    """A verdict says why a job failed, and with which exit status its ranks should end."""

    status: int
    summary: str
    """The summary names the rank at fault."""
    cause: str = ""

    def as_error(self, with_cause: bool) -> BaseException:
        if self.status == 128 + signal.SIGINT:
            return KeyboardInterrupt()
        if self.status > 128:
            return SystemExit(self.status)
        ending = "." if not self.cause else f": {self.cause}" if with_cause else "; its own output says why."
        return (InputError if self.status == BAD_INPUT else TrainingError)(self.summary + ending)


def blames_a_peer(error: BaseException) -> bool:
    """Whether an error comes from losing another rank. gloo raises plain RuntimeErrors, so only their text tells."""
    if isinstance(error, TrainingError) or not isinstance(error, RuntimeError):
        return isinstance(error, PeerError)
    return type(error).__name__.startswith("Dist") or _TRANSPORT.search(str(error)) is not None


def own_verdict(rank: int, error: BaseException) -> Verdict:
    """Returns the verdict for an error that this rank caused itself."""
    if isinstance(error, KeyboardInterrupt):
        return Verdict(128 + signal.SIGINT, f"Rank {rank} was interrupted")
    if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:
        return Verdict(128 + signal.SIGTERM, f"Rank {rank} was terminated")
    if isinstance(error, InputError | OSError | TrainingError):
        return Verdict(FAILED if isinstance(error, TrainingError) else BAD_INPUT, f"Rank {rank} stopped", str(error))
    return Verdict(FAILED, f"Rank {rank} failed", "".join(traceback.format_exception(error)).rstrip())


def post_verdict(store: Any, verdict: Verdict) -> Verdict:
    """Posts a verdict unless another rank has posted one first, and returns the one that is stored."""
    return Verdict(*json.loads(store.compare_set(_KEY, "", json.dumps(verdict))))


def read_verdict(store: Any) -> Verdict | None:
    return Verdict(*json.loads(store.get(_KEY))) if store.check([_KEY]) else None


def named(ranks: list[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks[:8]).capitalize() + (" and more" if ranks[8:] else "")
