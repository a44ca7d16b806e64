"""Predictions as a table under the user's own ids and labels."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fast_trainer.core._spreadsheets import FORMULA_START, PLAIN_NUMBER
from fast_trainer.data._arrays import offsets_of
from fast_trainer.data._examples import NodeExamples, RowExamples
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._texts import to_arrow

TABLE_SUFFIXES = (".csv", ".parquet")
_BYTES_PER_WRITE = 32 << 20


def prediction_rows(data: GraphData, examples: np.ndarray, scores: np.ndarray, task: str, names: list[str]) -> pa.Table:
    columns = _names_of(data, examples)
    if task == "regression" and len(names) == 1:
        return pa.table(columns | {"prediction": scores[:, 0]})
    if task == "regression":
        columns["prediction"] = _joined(
            pa.array(scores.reshape(-1)).cast(pa.string()), np.full(len(scores), len(names))
        )
    elif task == "multilabel":
        applies = scores > 0.5
        columns["prediction"] = _joined(pa.array(names).take(np.nonzero(applies)[1]), applies.sum(axis=1))
    else:
        columns["prediction"] = pa.array(names).take(scores.argmax(axis=1))
    return pa.table(columns | {f"score_{name}": values for name, values in zip(names, scores.T, strict=True)})


def _names_of(data: GraphData, rows: np.ndarray) -> dict[str, pa.Array]:
    """A row of a task table is named by its node's id and its time."""
    examples, columns = data.examples, {}
    if isinstance(examples, RowExamples):
        if examples.times is not None and data.clock is not None:
            times, places = np.unique(examples.times[rows], return_inverse=True)
            columns["time"] = pa.array(map(data.clock.text, times.tolist()), pa.string()).take(places)
        rows = examples.nodes[rows]
        examples = NodeExamples()
    if (ids := examples.ids(data.nodes)) is None:
        return {"id": pa.array(examples.first_numbers(data.nodes, rows))} | columns
    return {"id": to_arrow(ids.take(rows)).cast(pa.string())} | columns


def _joined(texts: pa.Array, counts: np.ndarray) -> pa.Array:
    return pc.binary_join(pa.ListArray.from_arrays(offsets_of(counts).astype(np.int32), texts), ";")


def _defused(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """`inert`, for a whole column."""
    if not pa.types.is_string(column.type):
        return column
    risky = pc.and_not(pc.match_substring_regex(column, FORMULA_START), pc.match_substring_regex(column, PLAIN_NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)


@contextlib.contextmanager
def table_writer(path: Path, schema: pa.Schema, as_csv: bool) -> Iterator[Callable[[pa.Table], None]]:
    pending: list[pa.Table] = []
    pending_bytes = 0

    def flush() -> None:
        nonlocal pending_bytes
        table = pa.concat_tables([schema.empty_table(), *pending]).combine_chunks()
        writer.write_table(pa.table(list(map(_defused, table.columns)), schema=schema) if as_csv else table)
        pending.clear()
        pending_bytes = 0

    def write(rows: pa.Table) -> None:
        nonlocal pending_bytes
        pending.append(rows)
        pending_bytes += rows.nbytes
        if pending_bytes >= _BYTES_PER_WRITE:
            flush()

    with (pyarrow.csv.CSVWriter if as_csv else pyarrow.parquet.ParquetWriter)(str(path), schema) as writer:
        yield write
        flush()
