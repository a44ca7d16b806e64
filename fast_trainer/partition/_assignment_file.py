"""Each node's part from a user's file: a value for each node in order, or a table of types, ids and parts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fast_trainer.core._errors import InputError, shown
from fast_trainer.data._arrays import as_numpy
from fast_trainer.data._graph_data import GraphData
from fast_trainer.data._sets import NodeSet, only
from fast_trainer.data._texts import ABSENT, TextNumbers, to_arrow
from fast_trainer.importers._column_values import first_values
from fast_trainer.importers._id_columns import columns_named_like_ids, named_id_column
from fast_trainer.importers.tables._cells import as_numbers, as_texts, without_zero_fractions
from fast_trainer.importers.tables._open import map_if_array, open_table
from fast_trainer.importers.tables._table import Chunk, Expectation, Table, plain_name

_PART_NAMES = ("part", "parts", "partition", "partid", "partitionid")
_TYPE_NAMES = ("type", "nodetype", "ntype")


def checked_parts(given: object, num_nodes: int, num_parts: int, origin: str) -> np.ndarray:
    parts = as_numpy(given, origin)
    parts = parts[:, 0] if parts.shape[1:] == (1,) else parts
    if parts.dtype.kind not in "biuf" or parts.shape != (num_nodes,):
        raise InputError(
            f"{origin} is {parts.dtype} of shape {parts.shape}, but must be a part for each of the {num_nodes} nodes."
        )
    if (bad := _first_invalid(parts, num_parts)) is not None:
        raise InputError(f"{origin} puts node {bad} in part {parts[bad]}, but {_valid_parts(num_parts)}.")
    return parts.astype(np.int32)


def read_assignment(
    path: Path, data: GraphData, num_parts: int, scratch: Path, encoding: str | None
) -> dict[str, np.ndarray]:
    """Returns the parts of each type's nodes."""
    array, has_types = map_if_array(path, scratch), len(data.node_sets) > 1
    if array is not None:
        if has_types:
            raise _needs_types(path, data)
        return {data.examples.node_set: checked_parts(array, data.nodes.count, num_parts, str(path))}
    table = open_table(path, scratch, Expectation(names_a_header=_is_header, encoding=encoding, holds="parts"))
    if not has_types:
        return {data.examples.node_set: _of_one_type(table, data, num_parts)}
    id_column, type_column, part_column = named_id_column(table), table.find(*_TYPE_NAMES), table.find(*_PART_NAMES)
    if id_column is None or type_column is None or part_column is None:
        raise _needs_types(path, data)
    return _by_id(table, [id_column, type_column, part_column], data, num_parts)


def _needs_types(path: Path, data: GraphData) -> InputError:
    return InputError(
        f"The dataset has several node types ({_type_list(data)}), each with ids of its own, "
        f"so {path} must be a table with a header that names the columns type, id and part."
    )


def _type_list(data: GraphData) -> str:
    return ", ".join(map(shown, data.node_sets))


def _of_one_type(table: Table, data: GraphData, num_parts: int) -> np.ndarray:
    path, num_nodes = table.path, data.nodes.count
    columns = [column for column in range(len(table.names)) if not table.is_row_counter(column)]
    named = table.find(*_PART_NAMES)
    if named is None and len(columns) not in (1, 2):
        raise InputError(f"{path} has {len(columns)} columns; name two of them id and part in a header.")
    id_column = named_id_column(table)
    if id_column is None and named is None and len(columns) == 2:
        like_ids = columns_named_like_ids(table)
        id_column = like_ids[0] if len(like_ids) == 1 and not _holds_parts(table, like_ids[0], num_parts) else None
    part_column = (
        next((column for column in reversed(columns) if column != id_column), None) if named is None else named
    )
    if part_column is None:
        raise InputError(f"{path} has ids, but no column of parts.")
    if id_column is None:
        id_column = _unnamed_id_column(table, part_column, data)
    if id_column is not None:
        return only(_by_id(table, [id_column, part_column], data, num_parts))
    parts = [_parts_in(table, chunk, num_parts) for chunk in table.chunks([part_column])]
    if (count := sum(map(len, parts))) != num_nodes:
        raise InputError(f"{path} has {count:,} rows, but there are {num_nodes:,} nodes; or add a column of ids.")
    return np.concatenate(parts)


def _holds_parts(table: Table, column: int, num_parts: int) -> bool:
    """Whether a column such as `machine_id` has too few values to hold ids."""
    return len(first_values(table, [column])[column].distinct) <= num_parts


def _unnamed_id_column(table: Table, part_column: int, data: GraphData) -> int | None:
    """Returns the column that holds the dataset's ids, or else the first that should."""
    others = [column for column in range(len(table.names)) if column != part_column]
    # pandas' nameless index holds the ids only beside a lone column of parts.
    others = [column for column in others if not table.is_row_counter(column)] or others
    if len(others) < 2:
        return others[0] if others else None
    ids, values = _node_ids(data.nodes), first_values(table, others)
    fitting = [
        column
        for column, cells in values.items()
        if 2 * len(cells.distinct) > len(cells) and (ids.find(without_zero_fractions(cells.texts)) != ABSENT).all()
    ]
    if any(not values[column].texts.equals(values[fitting[0]].texts) for column in fitting):
        raise InputError(f"{table.path}: each of the columns {table.labels(fitting)} could hold the ids; name one id.")
    return (fitting or others)[0]


def _is_header(row: Sequence[str]) -> bool:
    return any(plain_name(cell) in _PART_NAMES for cell in row) or not any(map(str.isdigit, row[-1]))


def _by_id(table: Table, columns: list[int], data: GraphData, num_parts: int) -> dict[str, np.ndarray]:
    """The columns hold the ids, the types if there are several, and the parts."""
    has_types = len(data.node_sets) > 1
    sets = [_PartsById(nodes, f"{shown(name)} node" if has_types else "node") for name, nodes in data.node_sets.items()]
    for chunk in table.chunks(columns):
        types = _types_in(table, chunk, data) if has_types else np.zeros(len(chunk.lines), np.int64)
        for number in np.unique(types):
            sets[number].add(table, chunk.filter(types == number), num_parts)
    return {name: of_type.finish(table) for name, of_type in zip(data.node_sets, sets, strict=True)}


def _types_in(table: Table, chunk: Chunk, data: GraphData) -> np.ndarray:
    """Returns each row's type as a position among the dataset's."""
    texts = as_texts(chunk.columns[1])
    types = pc.index_in(texts, pa.array(list(data.node_sets), texts.type)).fill_null(ABSENT).to_numpy()
    if (types == ABSENT).any():
        row = int(np.argmax(types == ABSENT))
        raise InputError(
            f"{table.place(chunk.lines[row])}: the dataset has no node type {shown(texts[row].as_py())}; "
            f"it has {_type_list(data)}."
        )
    return types


class _PartsById:
    """Collects the parts of one type's nodes. Messages call such a node a `noun`."""

    def __init__(self, nodes: NodeSet, noun: str) -> None:
        self._ids, self._parts, self._noun = _node_ids(nodes), np.full(nodes.count, -1, np.int32), noun

    def add(self, table: Table, chunk: Chunk, num_parts: int) -> None:
        texts, given, parts = as_texts(chunk.columns[0]), _parts_in(table, chunk, num_parts), self._parts
        nodes = self._ids.find(texts)
        if (nodes == ABSENT).any():
            nodes = np.where(nodes == ABSENT, self._ids.find(without_zero_fractions(texts)), nodes)
        if (nodes == ABSENT).any():
            row = int(np.argmax(nodes == ABSENT))
            place, unknown = table.place(chunk.lines[row]), texts[row].as_py()
            cure = "" if unknown.isascii() else "; if that is garbled, name the file's encoding with --encoding"
            raise InputError(f"{place}: the dataset has no {self._noun} {shown(unknown)}{cure}.")
        is_new = parts[nodes] < 0
        parts[nodes[is_new][::-1]] = given[is_new][::-1]
        if (parts[nodes] != given).any():
            row = int(np.argmax(parts[nodes] != given))
            raise InputError(
                f"{table.place(chunk.lines[row])}: the {self._noun} {shown(texts[row].as_py())} is already in part "
                f"{parts[nodes[row]]}; keep one of its rows."
            )

    def finish(self, table: Table) -> np.ndarray:
        if len(missing := np.flatnonzero(self._parts < 0)):
            first = shown(self._ids.text(missing[0]))
            raise InputError(f"{table.path} lacks {len(missing):,} {self._noun}(s), the first being {first}.")
        return self._parts


def _node_ids(nodes: NodeSet) -> TextNumbers:
    ids, numbers = TextNumbers(), nodes.original_index
    if nodes.ids is not None:
        ids.add(to_arrow(nodes.ids))
    else:
        ids.add(as_texts(pa.array(np.arange(nodes.count) if numbers is None else numbers)))
    return ids


def _parts_in(table: Table, chunk: Chunk, num_parts: int) -> np.ndarray:
    """Returns the checked part numbers in the chunk's last column."""
    parts, _ = as_numbers(chunk.columns[-1], table.decimal)
    if (bad := _first_invalid(parts, num_parts)) is not None:
        written = as_texts(chunk.columns[-1])[bad].as_py()
        raise InputError(
            f"{table.place(chunk.lines[bad])}: the part is {shown(written)}, but {_valid_parts(num_parts)}."
        )
    return parts.astype(np.int32)


def _first_invalid(parts: np.ndarray, num_parts: int) -> int | None:
    is_valid = (parts >= 0) & (parts < num_parts) & (parts == np.rint(parts))
    return None if is_valid.all() else int(np.argmin(is_valid))


def _valid_parts(num_parts: int) -> str:
    return f"with --parts {num_parts}, parts are whole numbers from 0 to {num_parts - 1}"
