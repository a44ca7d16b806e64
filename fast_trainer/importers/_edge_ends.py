"""Chooses the two columns of an edge table that hold the ends, and says where that choice is doubtful."""

import re
from collections.abc import Sequence

from fast_trainer.core._errors import InputError
from fast_trainer.importers._column_values import ColumnValues, first_values
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.tables._neo4j import columns_of_kind, field_of, untyped_name
from fast_trainer.importers.tables._table import Table, plain_name

Pairs = Sequence[tuple[str, str]]


def _with_suffixes(words: Pairs, suffixes: Sequence[str] = ("", "id", "node", "nodeid")) -> Pairs:
    return [(source + suffix, target + suffix) for source, target in words for suffix in suffixes]


_DIRECTED = _with_suffixes(
    [
        *(("source", "target"), ("src", "dst"), ("src", "dest"), ("src", "tgt"), ("src", "trg")),
        *(("source", "destination"), ("source", "dest"), ("origin", "destination")),
        *(("from", "to"), ("sender", "receiver")),
    ]
)
_START_END = _with_suffixes([("start", "end")], ("id", "node", "nodeid"))
_TRIPLE = _with_suffixes(
    [("head", "tail"), ("subject", "object"), ("subj", "obj")], ("", "id", "node", "nodeid", "entity", "entityid")
)
_SHORT_TRIPLES = (("h", "r", "t"), ("s", "p", "o"), ("s", "r", "o"), ("e1", "rel", "e2"))
_NUMBERED = [
    (form.format(stem, first), form.format(stem, second))
    for stem in ("node", "vertex", "entity", "id")
    for first, second in ("12", "ab")
    for form in ("{}{}", "{}{}id", "{}id{}")
]
_RELATION = re.compile(r"(rel|relation|relationship|predicate|pred|edgetype)(id|type|name|label)?|type")
_ROW_NUMBER = re.compile(r"(edge|e|row|line|link|record|rel)?(id|index|idx|no|nr|num|number)|row|edge|unnamed\d+|")
_AMOUNT = re.compile(r"weight|score|rating|count|amount|value|cost|distance|length|time|timestamp|date|year")
_KINDS_OF_NODE = re.compile(
    r"user|customer|item|movie|product|book|song|artist|author|paper|actor|merchant|business|drug|gene|disease|tag"
)
# These words name a node's part in an edge, and not its kind.
_ROLE = re.compile(
    r"source|target|src|dst|dest|tgt|from|^to|to$|start|^end|head|tail|subj|^obj|origin|sender|receiver|recipient|"
    r"parent|child|friend|follow|neighbo|manager|boss|cit(ing|ed)|ref|reply|other|left|right|prev|next|contact|"
    r"winner|loser|buyer|seller|^(node|vertex|.?)$"
)
_ROWS_JUDGED = 10_000
_CURE = "name the ends with --source-column and --target-column"


def _pair_in(names: Sequence[str], pairs: Pairs) -> list[int] | None:
    return next(([names.index(a), names.index(b)] for a, b in pairs if a in names and b in names), None)


def _neo4j_ends(row: Sequence[str]) -> list[int] | None:
    starts, ends = columns_of_kind(row, "start_id"), columns_of_kind(row, "end_id")
    return [starts[0], ends[0]] if starts and ends else None


def _short_triple(names: Sequence[str]) -> list[int] | None:
    return _pair_in(names, [(head, tail) for head, relation, tail in _SHORT_TRIPLES if relation in names])


def is_edge_header(row: Sequence[str]) -> bool:
    names = list(map(plain_name, row))
    if _neo4j_ends(row) or _pair_in(names, [*_DIRECTED, *_START_END, ("start", "end"), *_TRIPLE]):
        return True
    # Names such as node1 and node2 may be ids, so they need a third name beside them.
    has_third = any(name == "id" or _RELATION.fullmatch(name) for name in names)
    return bool(_short_triple(names) or (has_third and _pair_in(names, _NUMBERED)))


def end_columns(
    table: Table,
    taken: Sequence[int],
    job: ImportJob,
    end_names: Sequence[Sequence[str]] = (),
    described: Sequence[int] = (),
) -> tuple[int, int]:
    """Returns the source and target columns: those that the user chose, those named so, or else the first two.

    `end_names` lists what the column of each end may be called, if the ends are of different types.
    `described` are the columns that the user named as features or ignored. They are not guessed to be ends.
    """
    source, target = job.config.source_column, job.config.target_column
    chosen = [
        None if wanted is None else table.column(wanted, flag)
        for wanted, flag in ((source, "--source-column"), (target, "--target-column"))
    ]
    if end_names and not _named_ends(table, []):
        found = [
            table.find(*map(plain_name, names)) if c is None else c for c, names in zip(chosen, end_names, strict=True)
        ]
        chosen = found if None not in found and len({*found, *taken}) == 2 + len(taken) else chosen
    needed = chosen.count(None)
    named = _named_ends(table, job.warnings if needed == 2 else []) if table.has_header else None
    free = [column for column in named or range(len(table.names)) if column not in (*chosen, *taken)]
    if not named and len(others := [column for column in free if column not in described]) >= needed:
        free = others
    if len(free) > needed and (table.is_row_counter(free[0]) or (named and chosen[1] is None)):
        free.pop(0)
    if len(free) < needed or (chosen[0] == chosen[1] and source is not None):
        raise InputError(f"{table.path} needs a column for each end; check --source-column and --target-column.")
    spare = iter(free)
    first, second = (next(spare) if column is None else column for column in chosen)
    if needed and not named and len(free) > needed:
        _check_guess(table, (first, second), free[: needed + 1], job.warnings)
    return first, second


def _named_ends(table: Table, warnings: list[str]) -> list[int] | None:
    names = [plain_name(untyped_name(name)) for name in table.names]
    if ends := _neo4j_ends(table.names) or _pair_in(names, [*_DIRECTED, *_START_END]) or _short_triple(names):
        return ends
    ends = _pair_in(names, _TRIPLE)
    if ends and any(map(_RELATION.fullmatch, names)):
        return ends
    if ends and min(ends) < 2 + table.is_row_counter(0):
        # Outside knowledge graphs, an arc leads from its tail to its head, so the file's order decides.
        if ends[0] > ends[1]:
            warnings.append(
                f"the edges of {table.path} lead from {table.label(ends[1])} to {table.label(ends[0])}, "
                f"in the order of the columns; if that is wrong, {_CURE}"
            )
        return sorted(ends)
    return _pair_in(names, _NUMBERED)


def _check_guess(table: Table, ends: tuple[int, int], columns: list[int], warnings: list[str]) -> None:
    """Asks or warns where ends were taken by position, and the next column is as likely to be one.

    `columns` are the guessed columns, followed by that next one.
    """
    first, spare = columns[0], columns[-1]
    other = ends[1] if ends[0] == first else ends[0]
    names = {c: plain_name(table.names[c]) if table.has_header else "?" for c in (first, other, spare)}
    if _AMOUNT.fullmatch(names[spare]) and not _ROW_NUMBER.fullmatch(names[first]):
        return
    values = first_values(table, [first, other, spare], _ROWS_JUDGED)
    if len(values[first]) == 0 or values[spare].has_fractions or values[spare].is_empty:
        return
    doubt = None
    if _is_row_number(names[first], values[first], values[other], values[spare]):
        doubt = f"column {table.label(first)} looks like a row number"
        is_foreign = values[other].share_in(values[first]) == 0 < values[other].share_in(values[spare])
        # In a table such as id,parent,name, the ids are the sources.
        are_alike = values[other].is_text == values[spare].is_text or values[other].share_in(values[first]) == 0
        may_be_tree = "parent" in names[other] or _AMOUNT.fullmatch(names[spare]) or not are_alike
        is_counter = _ROW_NUMBER.fullmatch(names[first]) and (names[first] != "id" or values[first].is_numbering)
        if is_foreign or (is_counter and not may_be_tree):
            raise InputError(f"{table.path}: {doubt}, so it may not be an end of the edges; {_CURE}.")
    for end, opposite in ((other, first), (first, other)):
        has_few_values = len(values[end].distinct) < len(values[spare].distinct)
        is_apart = values[end].share_in(values[opposite]) == 0 < values[spare].share_in(values[opposite])
        if _RELATION.fullmatch(names[end]) or (has_few_values and is_apart):
            doubt = f"column {table.label(end)} looks like a relation, and column {table.label(spare)} like an end"
    if doubt:
        warnings.append(
            f"the edges of {table.path} lead from column {table.label(ends[0])} to column {table.label(ends[1])}, "
            f"but {doubt}; to settle it, {_CURE}"
        )


def _is_row_number(name: str, column: ColumnValues, second: ColumnValues, third: ColumnValues) -> bool:
    if not column.is_distinct:
        return False
    if _ROW_NUMBER.fullmatch(name):
        # A column called id may be the source, if the next column holds the same ids.
        return column.is_numbering or name != "id" or second.share_in(column) < 1
    return len(column) > 2 and column.is_numbering and (name == "?" or second.share_in(third) > 0)


def name_different_things(table: Table, ends: tuple[int, int]) -> bool:
    """Whether the ends are named like `userId` and `movieId`, and not like `caller` and `callee`."""
    if not table.has_header:
        return False
    fields = [field_of(table.names[end]) for end in ends]
    if any(field.group for field in fields):
        return fields[0].group != fields[1].group
    names = [re.sub(r"\d", "", plain_name(field.name)) for field in fields]
    stems = [re.sub(r"(id|idx|index|key)$", "", name) for name in names]
    if any(map(_ROLE.search, stems)) or stems[0] in stems[1] or stems[1] in stems[0]:
        return False
    length = max(3, min(map(len, stems)) - 2)
    is_one_word = stems[0][:length] == stems[1][:length]
    are_keys = all(stem != name for stem, name in zip(stems, names, strict=True))
    return not is_one_word and (are_keys or any(map(_KINDS_OF_NODE.fullmatch, stems)))
