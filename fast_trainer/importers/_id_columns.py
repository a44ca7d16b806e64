"""Finds the column of ids in a table of nodes, features or labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from fast_trainer.core._errors import InputError
from fast_trainer.importers._column_values import ColumnValues, first_values
from fast_trainer.importers._ids import IdIndex
from fast_trainer.importers.tables._cells import looks_like_number
from fast_trainer.importers.tables._neo4j import columns_of_kind, untyped_name
from fast_trainer.importers.tables._table import Table, is_position, plain_name

ID_NAMES = ("id", "nodeid", "node", "nodeidx", "vertexid", "vertex", "nid")
LABEL_NAMES = ("label", "labels", "class", "target", "category")
_ID_SUFFIX = re.compile(r"(?i:[\W_]id|^(user|item|account|customer|paper|product|u)id|^nodeindex)$|[a-z]I[dD]$")
_MOST_COLUMNS_JUDGED = 50


def names_an_id(row: Sequence[str]) -> bool:
    """Whether a row is a header, because one of its cells names a column of ids."""
    if plain_name(row[0] or row[min(1, len(row) - 1)]) in ID_NAMES or columns_of_kind(row, "id"):
        return True
    is_named = any(cell in ID_NAMES or (_ID_SUFFIX.search(cell) and " " not in cell) for cell in row)
    return is_named and not any(map(looks_like_number, row))


def named_id_column(table: Table) -> int | None:
    marked = columns_of_kind(table.names, "id")
    return marked[0] if marked else table.find(*ID_NAMES)


def columns_named_like_ids(table: Table) -> list[int]:
    """Returns the columns with names such as `user_id`, but not those such as `class_id`."""
    names = enumerate(map(untyped_name, table.names))
    return [c for c, name in names if _ID_SUFFIX.search(name) and plain_name(name)[:-2] not in LABEL_NAMES]


def id_column_of(table: Table, wanted: str | None, taken: Sequence[int] = ()) -> int:
    """Returns the id column of a table that must have one."""
    if wanted is not None:
        return table.column(wanted, "--id-column")
    named = named_id_column(table)
    if named is not None and named not in taken:
        return named
    first = next((column for column in range(len(table.names)) if column not in taken), None)
    if first is None:
        raise InputError(f"{table.path} has no column left for the ids; check --id-column.")
    follows_counter = table.is_row_counter(0) and len(table.names) > 1 and 1 not in taken
    return 1 if follows_counter and re.search(r"((?i:[\W_]id)|I[dD])$", table.names[1]) else first


def rival_id_column(table: Table, id_column: int, index: IdIndex) -> int | None:
    """Returns another column that is named like an id and holds the same ids in another order."""
    others = [column for column in columns_named_like_ids(table) if column != id_column]
    if not others:
        return None
    values = first_values(table, [id_column, *others[:_MOST_COLUMNS_JUDGED]])
    ids = values.pop(id_column).texts
    rivals = (c for c, cells in values.items() if cells.is_distinct and not cells.texts.equals(ids))
    return next((column for column in rivals if values[column].share_known(index) == 1), None)


def better_id_column(table: Table, id_column: int, wanted: pa.Array) -> int | None:
    """Returns a column without repeats that has more of the `wanted` ids than the id column has."""
    columns = list(dict.fromkeys([id_column, *range(min(len(table.names), _MOST_COLUMNS_JUDGED))]))
    ids, values = ColumnValues(wanted, table.decimal), first_values(table, columns)
    shares = {c: ids.share_in(cells) for c, cells in values.items() if c == id_column or cells.is_distinct}
    best = max(shares, key=shares.__getitem__)
    return best if best != id_column and shares[best] > 0.9 else None


@dataclass
class IdColumnFinder:
    """This finds the id column of a feature or label table, which may also have none.

    It trusts a name that can only mean ids. Any other column must also hold values that fit.
    """

    index: IdIndex
    """These are the nodes that are known so far."""
    wanted: str | None
    """This is the value of `--id-column`."""
    warnings: list[str]
    node_table: Table | None = None
    node_id_column: int = 0
    is_wanted_found: bool = field(default=False, init=False)

    @property
    def names(self) -> list[str]:
        """These are the names that the other inputs give to the ids."""
        table = self.node_table
        own = untyped_name(table.names[self.node_id_column]) if table and table.has_header else None
        return [name for name in (self.wanted, own) if name and plain_name(name) and not is_position(name)]

    def of_features(self, table: Table, is_only_file: bool) -> int | None:
        if (column := self._by_name(table, (), is_only_file)) is not None or len(table.names) == 1:
            return column
        values = self._candidates(table, ())
        if (column := self._likeliest_named(table, values)) is not None:
            return column
        for column, cells in values.items():
            if table.is_row_counter(column):
                if self._index_holds_ids(table, cells):
                    return column
            elif cells.is_text and (self.index.origin is None or self._is_known(cells)):
                return column
        return self._none(table, values)

    def of_labels(self, table: Table, labels: Sequence[int]) -> int | None:
        wanted = self.wanted or ""
        is_required = self.node_table is None and (is_position(wanted) or not self.is_wanted_found)
        if (column := self._by_name(table, labels, is_required)) is not None or len(table.names) == 1:
            return column
        values = self._candidates(table, [*labels, *([] if labels else label_named_columns(table))])
        named, first = self._likeliest_named(table, values), values.get(0)
        # Labels repeat and targets have fractions; ids do neither.
        if first is None or len(first.distinct) <= max(2, 0.9 * len(first)):
            known = (c for c, cells in values.items() if cells.is_text and self._is_known(cells))
            column = next(known, None) if named is None else named
            if column is None and first is not None and table.is_row_counter(0) and self._index_holds_ids(table, first):
                return 0
            return self._none(table, values) if column is None else column
        if named is not None and named != 0:
            fits = self.index.origin is None or self._is_known(first)
            if not fits or table.is_row_counter(0) or (len(table.names) == 2 and not labels):
                return named
            self.warnings.append(
                f"the ids of {table.path} were read from column {table.label(0)}; "
                f"if column {table.label(named)} holds them, name it id"
            )
        elif table.is_row_counter(0) and first.counts_rows and self.node_table is not None:
            nodes = self.index.find(first.texts)
            if first.share_known(self.index) == 0:
                return None
            if (nodes != range(len(nodes))).any():
                self.warnings.append(
                    f"the nameless first column of {table.path} was read as ids; if it only counts the rows, "
                    f"and they are in the order of {self.node_table.path}, delete it"
                )
        return id_column_of(table, None, labels)

    def _by_name(self, table: Table, taken: Sequence[int], is_required: bool) -> int | None:
        if self.wanted is not None and is_required:
            self.is_wanted_found = True
            return table.column(self.wanted, "--id-column")
        for name in self.names:
            if (column := table.find(plain_name(name))) is not None and column not in taken:
                self.is_wanted_found |= name == self.wanted
                return column
        named = named_id_column(table)
        if named is None or named in taken:
            return None
        nodes = self.node_table
        if nodes is not None and nodes.find(plain_name(table.names[named])) not in (None, self.node_id_column):
            self.warnings.append(
                f"column {table.label(named)} of {table.path} was joined to column {nodes.label(self.node_id_column)} "
                f"of {nodes.path}, and not to the column of the same name; check that it holds those ids"
            )
        return named

    def _candidates(self, table: Table, taken: Sequence[int]) -> dict[int, ColumnValues]:
        """Returns the columns that are varied and whole enough for ids. Of a wide table, only some are judged."""
        width = len(table.names)
        some = range(width) if width <= _MOST_COLUMNS_JUDGED else (0, 1, width - 1)
        columns = sorted({*some, *columns_named_like_ids(table)[:_MOST_COLUMNS_JUDGED]} - {*taken})
        values = first_values(table, columns)
        return {
            c: cells for c, cells in values.items() if 2 * len(cells.distinct) > len(cells) and not cells.has_fractions
        }

    def _is_known(self, cells: ColumnValues) -> bool:
        return cells.share_known(self.index) >= 0.5

    def _likeliest_named(self, table: Table, values: dict[int, ColumnValues]) -> int | None:
        named = [column for column in columns_named_like_ids(table) if column in values]
        fitting = [column for column in named if self.index.origin is None or self._is_known(values[column])]
        return max(fitting, key=lambda column: len(values[column].distinct), default=None)

    def _index_holds_ids(self, table: Table, cells: ColumnValues) -> bool:
        """Whether pandas' index holds ids, and not row numbers that are left from another frame."""
        nodes = self.node_table
        if cells.is_text:
            return nodes is None or self._is_known(cells)
        if cells.counts_rows:
            return False
        if nodes is not None:
            has_own_counter = nodes.is_row_counter(0) and self.node_id_column != 0
            return not has_own_counter and cells.share_known(self.index) == 1
        if cells.is_numbering:
            self.warnings.append(
                f"the nameless first column of {table.path} was read as ids; if it holds none, delete it"
            )
        return cells.is_numbering

    def _none(self, table: Table, values: dict[int, ColumnValues]) -> int | None:
        """Settles for no id column, with a warning if one of the columns may hold ids after all."""
        named = columns_named_like_ids(table)
        for column, cells in values.items():
            if table.is_row_counter(column):
                is_doubtful = not cells.counts_rows
            else:
                fits = cells.is_numbering if self.index.origin is None else cells.share_known(self.index) == 1
                is_doubtful = len(cells.distinct) > 2 and (fits or column in named)
            if is_doubtful:
                self.warnings.append(
                    f"the rows of {table.path} were joined by their order, but column {table.label(column)} "
                    "may hold ids; if so, name it id in a header"
                )
                break
        return None


def label_named_columns(table: Table) -> list[int]:
    return [c for c, name in enumerate(table.names) if plain_name(untyped_name(name)) in LABEL_NAMES]
