from collections.abc import Sequence
from typing import NamedTuple

from fast_trainer import _native


class Hop(NamedTuple):
    fanout: int
    replace: bool
    key: int
    labor: bool = False
    weighted: bool = False

    def native(self) -> _native.Hop:
        return _native.Hop(*self)


def hops_of_step(fanouts: Sequence[int], replace: bool, step_key: int, labor: bool, weighted: bool) -> list[Hop]:
    """The hop next to the seeds comes first."""
    return [Hop(fanout, replace, _native.derive(step_key, hop), labor, weighted) for hop, fanout in enumerate(fanouts)]
