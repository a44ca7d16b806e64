"""A random draw is a pure function of (seed, purpose, epoch, step, hop, node)."""

from enum import IntEnum
from functools import reduce

from fast_trainer import _native

SAMPLER_VERSION = 1
"""Raise this whenever the batches for a given seed change."""


class Purpose(IntEnum):
    """What a key is for. Each purpose has random numbers of its own."""

    ORDER = 0
    TRAINING = 1
    EVALUATION = 2
    INITIAL_WEIGHTS = 3
    DROPOUT = 4
    CACHE = 5
    AUGMENTATION = 6


def random_key(seed: int, purpose: Purpose, epoch: int = 0, step: int = 0) -> int:
    return reduce(_native.derive, (seed, int(purpose), epoch, step), 0)
