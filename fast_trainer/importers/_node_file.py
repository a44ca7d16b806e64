"""Joins the rows of a feature or label file to the nodes."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from fast_trainer.core._errors import InputError
from fast_trainer.importers._ids import IdIndex, counted_ids
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers._unknown_ids import UnknownIds


class NodeFile:
    """A node file gives data for each node, either under their ids or in the nodes' order."""

    rows_are: str
    """This is what messages call the rows."""

    def __init__(self, path: Path, job: ImportJob) -> None:
        self.path, self._job = path, job
        self.keys: pa.Array | None = None
        """These are the ids of the rows, or None for a file without ids."""

    def count_rows(self) -> int:
        """Returns the number of rows of a file without ids."""
        raise NotImplementedError

    def number_rows(self, first_id: int) -> None:
        """Gives ids to the rows of a file that has none."""
        self.keys = counted_ids(first_id, self.count_rows())

    def join(self, index: IdIndex) -> None:
        """Looks up or adds the file's ids."""
        if self.keys is not None:
            unknown = UnknownIds(index, self._job.config.dangling, self.rows_are)
            unknown.resolve([self.keys], self._place_of_row)
            unknown.finish(self._job)

    def _place_of_row(self, row: int) -> str:
        return str(self.path)

    def _nodes_of_rows(self, index: IdIndex, num_rows: int, num_listed: int) -> np.ndarray:
        """Returns each row's node, or ABSENT. A file without ids covers the first `num_listed` nodes."""
        if self.keys is not None:
            return index.find(self.keys)
        self._check_count(num_rows, index, num_listed)
        return np.arange(num_listed)

    def _check_count(self, num_rows: int, index: IdIndex, num_listed: int) -> None:
        if num_rows != num_listed:
            raise InputError(
                f"{self.path} has {num_rows:,} rows, but needs one for each of the {num_listed:,} nodes in "
                f"{index.origin}, or a column named id."
            )
