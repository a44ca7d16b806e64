"""Files from `torch.save`, loaded as tensors and arrays of numbers only."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.data._arrays import as_numpy

_NUMBER_TYPES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")


class _PickledType:
    """This stands in for `numpy.dtype` in a pickle, and admits only numbers."""

    def __init__(self, code: str, *flags: Any) -> None:
        if code not in _NUMBER_TYPES:
            raise pickle.UnpicklingError("an array holds more than numbers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _PickledArray:
    """This stands in for `numpy.ndarray` in a pickle, so that the file cannot call NumPy's own constructors."""

    def __init__(self, *ignored: Any) -> None:
        self.values = np.zeros(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, is_fortran, content = state
        self.values = np.frombuffer(content, kind.dtype).reshape(shape, order="F" if is_fortran else "C")


_STAND_INS: list[Any] = [
    (_PickledType, "numpy.dtype"),
    (_PickledArray, "numpy.ndarray"),
    (_PickledArray, "numpy.core.multiarray._reconstruct"),
    (_PickledArray, "numpy._core.multiarray._reconstruct"),
    # An empty array's content is pickled as a call of `bytes`.
    (lambda: b"", "builtins.bytes"),
]


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_arrays(item) for key, item in value.items()}
    return value.values if isinstance(value, _PickledArray) else value


def load_torch_file(path: Path, required: bool = False) -> Any:
    """Returns what the file holds, or None if there is no such file. No code in the file is run."""
    import torch

    if not path.is_file():
        if required:
            raise InputError(f"{path} is missing.")
        return None
    # Before 2.6, a crafted file could run code even with weights_only (CVE-2025-32434).
    if torch.__version__ < "2.6":
        raise InputError(f"Reading {path} safely needs torch 2.6 or later; upgrade torch.")
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_STAND_INS):
            return _with_arrays(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is damaged or holds more than tensors, so it is not unpickled.") from error
    except Exception as error:
        raise InputError(f"{path} is damaged ({first_line(error)}).") from error


def split_dict(value: Any, name: Path | str) -> dict[str, np.ndarray]:
    """Returns a loaded dict of splits as arrays. A column of node numbers becomes a plain list of them."""
    if not isinstance(value, dict):
        raise InputError(f"{name} must hold a dict of train, valid and test.")
    arrays = {split: as_numpy(nodes, f"{name}: {shown(split)}") for split, nodes in value.items()}
    return {split: nodes[:, 0] if nodes.shape[1:] == (1,) else nodes for split, nodes in arrays.items()}
