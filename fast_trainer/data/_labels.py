"""Labels, and the task that they imply."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fast_trainer.core._errors import InputError
from fast_trainer.data._arrays import as_numpy, first_outside, packed

TASKS = ("multiclass", "binary", "multilabel", "regression")
MAX_CLASSES = 100_000
NO_CLASS = -1


@dataclass(frozen=True, eq=False)
class Labels:
    """The label of every example, with the task that says how to read it."""

    values: np.ndarray
    """multiclass, binary: int64 [examples], NO_CLASS where missing.
    multilabel: float32 [examples, labels] of 0, 1 or NaN.
    regression: float32 [examples] or [examples, targets], NaN where missing.
    """
    task: str
    names: tuple[str, ...]
    """The classes, labels or targets as the user wrote them; one for each output of a model."""

    @property
    def has_classes(self) -> bool:
        return self.task in ("multiclass", "binary")

    def known(self, examples: np.ndarray | slice = slice(None)) -> np.ndarray:
        """A mask over `examples`: which have at least one label."""
        values = self.values[examples]
        if self.has_classes:
            return values != NO_CLASS
        return ~np.isnan(values) if values.ndim == 1 else ~np.isnan(values).all(axis=1)

    def spread(self, rows: np.ndarray, examples: np.ndarray, num_examples: int) -> "Labels":
        """Gives examples[i] the labels in rows[i], and all other examples none."""
        shape = (num_examples, *self.values.shape[1:])
        values = np.full(shape, NO_CLASS if self.has_classes else np.nan, self.values.dtype)
        values[examples] = self.values[rows]
        return Labels(values, self.task, self.names)

    def check_shape(self, num_examples: int) -> None:
        if self.task not in TASKS:
            raise InputError(f"The task {self.task!r} is unknown.")
        flat = self.has_classes or (self.task == "regression" and len(self.names) == 1)
        shape = (num_examples,) if flat else (num_examples, len(self.names))
        dtype = np.dtype(np.int64 if self.has_classes else np.float32)
        if (self.values.shape, self.values.dtype) != (shape, dtype) or not self.names:
            raise InputError(f"The labels are {self.values.dtype} {self.values.shape}, but must be {dtype} {shape}.")

    def check(self) -> None:
        if self.has_classes and (bad := first_outside(self.values, NO_CLASS, len(self.names))) is not None:
            raise InputError(f"Label {bad} is {self.values[bad]}, but there are {len(self.names)} classes.")


def class_labels(classes: np.ndarray, names: tuple[str, ...], task: str | None) -> Labels:
    if task == "binary" and len(names) != 2:
        raise InputError(f"The task binary needs two classes, but the labels have {len(names)}.")
    return Labels(packed(classes, np.int64), task or ("binary" if len(names) == 2 else "multiclass"), names)


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def labels_from_array(y: Any, num_examples: int, name: str, task: str | None = None) -> Labels | None:
    """Class k stays class k. Negative classes and NaN mean "no label"."""
    values = as_numpy(y, name)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, but holds {values.dtype}.")
    if values.ndim not in (1, 2) or len(values) != num_examples:
        raise InputError(f"{name} has shape {values.shape}, but needs {num_examples} rows of labels.")
    if values.size == 0:
        return None
    values = values.astype(np.int8) if values.dtype == bool else values
    table = values.reshape(num_examples, -1)
    if np.isinf(table).any():
        raise InputError(f"{name} is infinite in row {np.argmax(np.isinf(table).any(axis=1))}; use NaN for no label.")
    task = task or _implied_task(table)
    if task == "regression":
        return Labels(_targets(table, name), task, numbered(table.shape[1]))
    if task == "multilabel":
        return Labels(_indicators(table, name), task, numbered(table.shape[1]))
    classes = _classes(table, name)
    if classes.max() == NO_CLASS:
        return None
    return class_labels(classes, numbered(max(2, int(classes.max()) + 1)), task)


def _implied_task(table: np.ndarray) -> str | None:
    """None stands for classes, where their number decides."""
    present = table[~np.isnan(table)]
    if table.shape[1] > 1:
        return "multilabel" if np.isin(present, (-1, 0, 1)).all() else "regression"
    if table.dtype.kind != "f" or ((present == np.rint(present)) & (present >= -1) & (present < 1000)).all():
        return None
    return "regression"


def _targets(table: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        targets = packed(table[:, 0] if table.shape[1] == 1 else table, np.float32)
    if np.isinf(targets).any():
        raise InputError(f"{name} holds a target that does not fit float32; rescale the targets.")
    return targets


def _indicators(table: np.ndarray, name: str) -> np.ndarray:
    valid = np.isnan(table) | np.isin(table, (-1, 0, 1))
    if not valid.all():
        row, column = np.argwhere(~valid)[0]
        raise InputError(f"{name} has {table[row, column]} in row {row}, but multilabel needs 0, 1 or no label.")
    return packed(np.where(table < 0, np.nan, table), np.float32)


def _classes(table: np.ndarray, name: str) -> np.ndarray:
    if table.shape[1] > 1:
        if not (np.isin(table, (0, 1)).all() and (table.sum(axis=1) <= 1).all()):
            raise InputError(f"{name} has several labels in a row, so its task cannot be multiclass or binary.")
        return np.where(table.any(axis=1), table.argmax(axis=1), NO_CLASS)
    column = table[:, 0]
    known = column >= 0
    unfit = known & ((column != np.rint(column)) | (column >= np.int64(MAX_CLASSES)))
    if unfit.any():
        row = int(np.argmax(unfit))
        raise InputError(
            f"{name} has {column[row]} in row {row}, but classes are whole numbers below {MAX_CLASSES:,}; "
            "for quantities, choose the task regression."
        )
    return np.where(known, column, 0).astype(np.int64) - ~known
