from dataclasses import dataclass

import numpy as np

from fast_trainer.core._errors import InputError
from fast_trainer.data._arrays import concatenated_ranges


@dataclass(frozen=True, eq=False)
class Ragged:
    """Lists of different lengths: list i is values[offsets[i]:offsets[i + 1]]."""

    offsets: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, rows: np.ndarray) -> "Ragged":
        starts = self.offsets[rows]
        positions, offsets = concatenated_ranges(starts, self.offsets[rows + 1] - starts)
        return Ragged(offsets, self.values[positions])

    def text(self, row: int) -> str:
        """List `row` read as UTF-8."""
        return self.values[self.offsets[row] : self.offsets[row + 1]].tobytes().decode(errors="replace")

    def check(self, name: str) -> None:
        offsets = self.offsets
        if offsets[0] != 0 or offsets[-1] != len(self.values) or (offsets[1:] < offsets[:-1]).any():
            raise InputError(f"The offsets of the {name} do not ascend from 0 to {len(self.values)}.")
