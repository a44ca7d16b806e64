"""Named sets of examples: how they are given, checked and drawn."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from fast_trainer import _native
from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._arrays import as_numpy, first_outside, whole_numbers
from fast_trainer.data._labels import Labels

STANDARD_SPLITS = ("train", "valid", "test")
DEFAULT_FRACTIONS = (0.6, 0.2, 0.2)
_SPELLINGS = {
    **{name: name for name in STANDARD_SPLITS},
    **dict.fromkeys(("val", "validation", "validate", "dev"), "valid"),
    "training": "train",
    "testing": "test",
}


def split_name(written: str) -> str:
    """`Val` and `validation` are `valid`, and so on; other names stay as they are."""
    return _SPELLINGS.get(written.strip().lower(), written)


def select(selection: Any, count: int, name: str) -> np.ndarray:
    """A private int64 copy of the ids that a list of ids or a boolean mask stands for."""
    array = as_numpy(selection, name)
    if array.dtype == bool:
        if array.shape != (count,):
            raise InputError(f"{name} is a mask of shape {array.shape}, but must have {count} entries.")
        return np.flatnonzero(array)
    ids = whole_numbers(array, name)
    if (bad := first_outside(ids, 0, count)) is not None:
        raise InputError(f"{name} holds the id {ids[bad]}, but ids run from 0 to {count - 1}.")
    return ids.astype(np.int64)


def checked_splits(given: Mapping[str, Any], count: int, describe: Callable[[int], str] = str) -> dict[str, np.ndarray]:
    """Resolves masks, drops repeats, and refuses an example that is in two standard splits."""
    splits: dict[str, np.ndarray] = {}
    for written, selection in given.items():
        if not isinstance(written, str) or split_name(written) in splits:
            raise InputError(f"The split name {shown(written)} is given twice or is not text.")
        ids = select(selection, count, f"The split {written!r}")
        if np.count_nonzero(_mask(ids, count)) < len(ids):
            ids = ids[np.sort(np.unique(ids, return_index=True)[1])]
        splits[split_name(written)] = ids
    for first, second in combinations([name for name in STANDARD_SPLITS if name in splits], 2):
        shared = splits[second][_mask(splits[first], count)[splits[second]]]
        if len(shared):
            raise InputError(
                f"The splits {first} and {second} share {len(shared)} id(s), the first being "
                f"{describe(int(shared[0]))}; that leaks labels, so keep each in one split."
            )
    return splits


def _mask(ids: np.ndarray, count: int) -> np.ndarray:
    mask = np.zeros(count, bool)
    mask[ids] = True
    return mask


def random_splits(
    labels: Labels | None, count: int, fractions: Sequence[float] = DEFAULT_FRACTIONS, seed: int = 0
) -> dict[str, np.ndarray]:
    """Splits the labelled examples, or all of them where there are no labels."""
    ids = np.arange(count) if labels is None else np.flatnonzero(labels.known())
    _native.shuffle(ids, _native.derive(seed, 0))
    ends = np.minimum(np.rint(np.cumsum([0, *fractions]) * len(ids)).astype(np.int64), len(ids))
    return {name: np.sort(ids[ends[i] : ends[i + 1]]) for i, name in enumerate(STANDARD_SPLITS)}
