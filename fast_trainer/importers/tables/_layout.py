"""Works out a text table's delimiter, title, header and decimal mark from its first lines."""

import contextlib
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from fast_trainer.core._errors import InputError, shown
from fast_trainer.importers.tables._cells import FALSE_WORDS, NO_VALUE, TRUE_WORDS, looks_like_number
from fast_trainer.importers.tables._table import Expectation, check_width
from fast_trainer.importers.tables._text_stream import WHITESPACE, Record, RecordReader, is_comment

_DELIMITERS = ("\t", ";", ",", "|")
_MOST_TITLE_ROWS = 10
_MOST_CELLS_JUDGED = 200
_COMMA_NUMBER = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_POINT_NUMBER = re.compile(r"[+-]?\d*\.\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

Rows = list[list[str]]


@dataclass(frozen=True)
class Layout:
    """How a text table is written, as its first lines show."""

    delimiter: str
    width: int
    """Without the empty columns that a trailing delimiter makes."""
    header: list[str] | None
    lines_before_data: int
    num_titles: int
    decimal: str
    doubtful_number: str | None = None
    """A number such as `2.101`, if nothing shows that its point is not a thousands mark."""


def find_layout(path: Path, head: list[str], expected: Expectation) -> Layout:
    stated = re.fullmatch(r'"?sep=(.)"?\n', head[0], re.IGNORECASE) if head else None
    head = ["\n", *head[1:]] if stated else head
    delimiter = expected.delimiter or (stated[1] if stated else _delimiter(path, head, expected.least_columns))
    records = _records(path, head, delimiter, strict=True)
    if not records:
        return Layout(delimiter, expected.least_columns, None, 0, 0, ".")
    usual_width = _usual_width(records)[0]
    check_width(path, usual_width, expected.least_columns)
    num_titles = _count_titles(records, usual_width, expected)
    first, *rest = records[num_titles:]
    if num_titles and expected.header is not False and _is_short_header(records[num_titles - 1], first, expected):
        num_titles, rest = num_titles - 1, [first, *rest]
        line, names = records[num_titles]
        has_trailing_delimiter = not any(record.cells[-1] for record in rest)
        first = Record(line, [*names, ""] if has_trailing_delimiter else ["", *names])
    rows = [first.cells, *(record.cells for record in rest if len(record.cells) == usual_width)]
    width = max(expected.least_columns, *(_filled_width(row) for row in rows))

    has_header = expected.header
    if has_header is None:
        has_header = _is_header(rows, expected)
    if has_header is None and expected.header_flag:
        raise InputError(
            f"{path}, line {first.line}: {shown(delimiter.join(first.cells))} could be a header or data; "
            f"pass --{expected.header_flag} or --no-{expected.header_flag}."
        )
    decimal = expected.decimal or _decimal_mark(rows[bool(has_header) :], delimiter)
    doubt = _doubtful_number(rows[bool(has_header) :]) if delimiter == ";" and not expected.decimal else None
    if has_header:
        header_lines = 1 + "".join(first.cells).count("\n")
        names = (first.cells + [""] * width)[:width]
        return Layout(delimiter, width, names, first.line - 1 + header_lines, num_titles, decimal, doubt)
    header = _commented_header(path, head[: first.line - 1], delimiter, width, expected)
    return Layout(delimiter, width, header, first.line - 1, num_titles, decimal, doubt)


def _records(path: Path, head: list[str], delimiter: str, strict: bool = False) -> list[Record]:
    """Stops at a quote that the head does not close."""
    records: list[Record] = []
    try:
        for record in RecordReader(path, delimiter).records(head):
            records.append(record)
    except InputError:
        if strict and not records:
            raise
    return records


def _filled_width(row: list[str]) -> int:
    return next((len(row) - i for i, cell in enumerate(reversed(row)) if cell), 0)


def _usual_width(records: list[Record]) -> tuple[int, float]:
    """The commonest number of cells, and its share of the rows. Lone cells at the top are titles."""
    widths = [len(record.cells) for record in records]
    start = next((i for i, width in enumerate(widths[: _MOST_TITLE_ROWS + 1]) if width > 1), 0)
    if not all(map(_has_letter, (record.cells for record in records[:start]))) or len(widths) - start < 2:
        start = 0
    width, count = max(Counter(widths[start:]).most_common(), key=lambda entry: (entry[1], entry[0] > 1))
    return width, count / (len(widths) - start)


def _delimiter(path: Path, head: list[str], least_columns: int) -> str:
    shares: dict[str, tuple[int, float]] = {}
    for delimiter in (*_DELIMITERS, WHITESPACE):
        if (records := _records(path, head, delimiter)) and _usual_width(records)[0] > 1:
            shares[delimiter] = _usual_width(records)
    spaced = shares.pop(WHITESPACE, None)
    best = max(shares, key=lambda delimiter: shares[delimiter][1], default=None)
    if best is None:
        # A lone column of names has spaces in some rows only.
        return WHITESPACE if spaced and (least_columns > 1 or spaced[1] > 0.9) else ","
    mixes_tabs_and_spaces = (
        best == "\t" and spaced is not None and spaced[0] == shares[best][0] and spaced > shares[best]
    )
    # Such as `1 2 0,5`, or two ids and a dict of attributes.
    starts = [record.cells[0].split()[:2] for record in _records(path, head, best)[-5:]]
    has_spaced_ids = best == "," and all(len(start) == 2 and "".join(start).isdecimal() for start in starts)
    return WHITESPACE if mixes_tabs_and_spaces or has_spaced_ids else best


def _has_letter(cells: list[str]) -> bool:
    return any(re.search(r"[^\W\d]|^[#%]", cell) and not looks_like_number(cell) for cell in cells[:_MOST_CELLS_JUDGED])


def _count_titles(records: list[Record], width: int, expected: Expectation) -> int:
    rows = [record.cells for record in records]
    most = next((i for i, row in enumerate(rows[:_MOST_TITLE_ROWS]) if not _has_letter(row)), _MOST_TITLE_ROWS)
    most = min(most, len(rows) - 1)
    if expected.header is not False:
        for i in range(most + 1):
            if len(rows[i]) == width and expected.names_a_header(rows[i]):
                return i
            # A row of group names above the header has gaps where an edge has its target.
            lacks_target = expected.least_columns > 1 and rows[i][1:2] == [""]
            if i == most or not (lacks_target or _may_be_title(records[i], records[i + 1 :], width)):
                break
    count = 0
    while count < most and (len(rows[count]) != width or _is_remark(rows[count], rows[count + 1 :])):
        count += 1
    # A spreadsheet pads its title to the table's width. Only a header below tells that from data.
    padded = count
    while padded < most and width > 1 and _filled_width(rows[padded]) == 1:
        padded += 1
    below = [row for row in rows[padded:] if len(row) == width]
    return padded if padded > count and below and (expected.header or _is_header(below, expected)) else count


def _is_short_header(record: Record, below: Record, expected: Expectation) -> bool:
    """R writes no name for its column of row names."""
    is_named = expected.names_a_header(record.cells) and not expected.names_a_header(below.cells)
    return is_named and len(record.cells) == len(below.cells) - 1


def _may_be_title(record: Record, below: list[Record], width: int) -> bool:
    """Keeps data from being skipped because a later row happens to look like a header."""
    cells = record.cells
    if len(cells) != width or below[0].line > record.line + 1 or any(" " in cell for cell in cells):
        return True
    is_padded = width > 1 and _filled_width(cells) == 1
    return is_padded or (looks_like_number(below[-1].cells[0]) and not looks_like_number(cells[0]))


def _is_remark(row: list[str], below: Rows) -> bool:
    """`#remark` without a space, above ids that are numbers."""
    return row[0].startswith(("#", "%")) and looks_like_number(below[-1][0])


def _is_value(cell: str) -> bool:
    return looks_like_number(cell) or cell.lower() in (*TRUE_WORDS, *FALSE_WORDS)


def _is_header(rows: Rows, expected: Expectation) -> bool | None:
    """Whether the first row is a header; None where nothing tells."""
    if expected.names_a_header(rows[0]):
        return True
    first, *rest = (row[:_MOST_CELLS_JUDGED] for row in rows)
    if len(first) > 2 and first == ["", *map(str, range(len(first) - 1))]:
        return True
    # pandas numbers nameless columns. Above fractions, those numbers are no row of data.
    if len(first) > 2 and first == list(map(str, range(len(first)))) and rest:
        return all(any("." in cell for cell in row) for row in rest)
    if not rest or any(_is_value(cell) or (cell and cell.lower() in NO_VALUE) for cell in first):
        return False
    below = {cell for row in rest for cell in row if cell}
    if not below.isdisjoint(first):
        return False
    columns = [[cell for cell in column if cell.lower() not in NO_VALUE] for column in zip(*rest, strict=True)]
    named = [(name, cells) for name, cells in zip(first, columns, strict=False) if name and cells]
    if any(sum(map(_is_value, cells)) > 0.8 * len(cells) for _, cells in named):
        return True
    if expected.is_known_id is not None and any(map(expected.is_known_id, first)):
        return False
    if any(_shape(name) in map(_shape, cells) for name, cells in named):
        return False
    numbered = [(name, cells) for name, cells in named if all(re.search(r"\d", cell) for cell in cells)]
    if any(not re.search(r"\d", name) for name, _ in numbered):
        return True
    if any(len(name) in map(len, cells) and len(re.findall(r"\d", name)) > 1 for name, cells in numbered):
        return False
    if any(len(cells) >= 20 and len(set(cells)) <= len(cells) / 10 for _, cells in named):
        return True
    return True if expected.is_known_id is not None else None


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "9", cell)


def _commented_header(
    path: Path, above: list[str], delimiter: str, width: int, expected: Expectation
) -> list[str] | None:
    """SNAP and numpy.savetxt put the header in the last comment."""
    last = next((line for line in reversed(above) if line.strip()), "")
    if is_comment(last) or last.startswith("#"):
        with contextlib.suppress(ValueError):
            ((_, cells),) = _records(path, [last.lstrip("#% \t")], delimiter)
            if len(cells) == width and expected.names_a_header(cells):
                return cells
    return None


def _doubtful_number(rows: Rows) -> str | None:
    """Semicolons are usual where the decimal mark is a comma, and there a point marks thousands."""
    cells = [cell for row in rows for cell in row[:_MOST_CELLS_JUDGED]]
    points = list(filter(_POINT_NUMBER.fullmatch, cells))
    is_settled = any(map(_COMMA_NUMBER.fullmatch, cells)) or not all(map(_THOUSANDS.fullmatch, points))
    return None if is_settled or not points else points[0]


def _decimal_mark(rows: Rows, delimiter: str) -> str:
    cells = [cell for row in rows for cell in row[:_MOST_CELLS_JUDGED]]
    commas, points = (list(filter(form.fullmatch, cells)) for form in (_COMMA_NUMBER, _POINT_NUMBER))
    if any(not _THOUSANDS.fullmatch(cell) for cell in points):
        return "."
    if any(delimiter == ";" or not _THOUSANDS.fullmatch(cell) for cell in commas):
        return ","
    return "?" if delimiter == ";" and not points else "."
