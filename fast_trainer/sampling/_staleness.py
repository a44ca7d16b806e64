"""Lets training rehearse a frozen history.

After a freeze, an example sees only an old history, or none if its node is new. Examples from before the freeze never
do, so a model trained on them would take an active node for one that has long been idle.
"""

import numpy as np


def lags_behind(frozen_at: int, times: np.ndarray | None) -> np.ndarray:
    """How old the history is for each example after the freeze, in ascending order."""
    return np.zeros(0, np.int64) if times is None else np.sort(times[times > frozen_at] - frozen_at)


def drawn_lags(lags: np.ndarray, share: float, key: int, count: int) -> np.ndarray:
    """For each of a step's examples, one of `lags` with the chance `share`, and else 0."""
    # A generator's raw bits, unlike its distributions, are the same in every version of NumPy.
    chances, picks = np.random.PCG64(key).random_raw((2, count))
    return np.where(chances >> 11 < share * 2**53, lags[picks % len(lags)], 0)
