"""Delimited text. Regular blocks go through pyarrow; any other block goes record by record."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._progress import progress_bar
from fast_trainer.importers.tables._cells import mask_of
from fast_trainer.importers.tables._encoding import find_encoding
from fast_trainer.importers.tables._layout import find_layout
from fast_trainer.importers.tables._table import Chunk, Expectation, Table
from fast_trainer.importers.tables._text_stream import (
    WHITESPACE,
    Record,
    RecordReader,
    TextStream,
    is_comment,
    open_text,
)

_BLOCK_CHARS = 8 << 20
_HEAD_ROWS, _HEAD_CHARS, _LEAST_HEAD_ROWS = 1000, 1 << 20, 20
_MOST_LINES_BEFORE_DATA = 100_000
_DELIMITER_NAMES = {",": "commas", "\t": "tabs", ";": "semicolons", WHITESPACE: "spaces"}


def _head(stream: TextStream) -> list[str]:
    lines: list[str] = []
    rows = chars = 0
    for line in stream.lines():
        lines.append(line)
        rows += bool(line.strip()) and not is_comment(line)
        chars += len(line)
        if rows >= _HEAD_ROWS or chars >= _HEAD_CHARS * (1 if rows >= _LEAST_HEAD_ROWS else 16):
            break
        if len(lines) > _MOST_LINES_BEFORE_DATA:
            if rows:
                break
            raise InputError(f"{stream.path} has no data in its first {_MOST_LINES_BEFORE_DATA:,} lines.")
    return lines


def _beyond_ascii(column: pa.Array) -> str:
    """Returns the first cell that is not ASCII, or the empty text."""
    row = pc.index(pc.string_is_ascii(column), False).as_py()
    return column[row].as_py() if row >= 0 else ""


class TextTable(Table):
    """A table in a delimited text file."""

    _may_have_stray_quotes = True

    def __init__(self, path: Path, expected: Expectation, stored_at: Path | None = None) -> None:
        """`stored_at` is where the text lies, if it was copied out of `path`."""
        self._stored_at, self._expected = stored_at or path, expected
        self._encoding = find_encoding(self._stored_at, expected.encoding)
        with open_text(self._stored_at, self._encoding) as stream:
            head = _head(stream)
        self._layout = layout = find_layout(path, head, expected)
        self.path, self.has_header, self.decimal = path, layout.header is not None, layout.decimal
        self.names = layout.header or list(map(str, range(layout.width)))
        # Files that were joined repeat their header.
        self._header_line = head[layout.lines_before_data - 1] if self.has_header else None
        self._num_comments = sum(map(is_comment, head[: layout.lines_before_data]))
        self._num_later_comments = 0
        self._is_checked = self._has_warned_of_quotes = self._has_short_rows = False
        if layout.header:
            self._check_quotes(layout.lines_before_data - "".join(layout.header).count("\n"), layout.header, ())
        if layout.doubtful_number:
            expected.warn(
                f"{path} has semicolons, and numbers such as {layout.doubtful_number} were read as fractions; "
                "if the point marks thousands, remove it from the file; if not, --decimal . ends this warning"
            )

    def description(self) -> str:
        layout, comments = self._layout, self._num_comments + self._num_later_comments
        facts = [
            self._form(),
            "with a header" if self.has_header else "no header",
            "decimal commas" if self.decimal == "," else "",
            f"{layout.num_titles} title line(s) skipped" if layout.num_titles else "",
            f"{comments:,} comment(s) skipped" if comments else "",
        ]
        return ", ".join(filter(None, facts))

    def chunks(self, columns: Sequence[int]) -> Iterator[Chunk]:
        reader = RecordReader(self.path, self._layout.delimiter)
        wants_sample = bool(self._encoding.doubtful_line) and not self._is_checked
        samples = [""] * len(columns)
        with (
            open_text(self._stored_at, self._encoding) as stream,
            progress_bar(f"reading {self.path.name}", self._stored_at.stat().st_size, "B") as bar,
        ):
            reader.lines_read = sum(1 for _ in islice(stream.lines(), self._layout.lines_before_data))
            while block := stream.block(_BLOCK_CHARS):
                regular = self._parse_regular(block, columns)
                if regular is None:
                    chunk = self._from_records(reader.records(io.StringIO(block), stream.lines()), columns)
                else:
                    chunk = Chunk(regular, reader.lines_read + 1 + np.arange(len(regular[0])))
                    reader.lines_read += len(chunk.lines)
                bar.update(stream.bytes_read - bar.n)
                if wants_sample and not block.isascii():
                    samples = [old or _beyond_ascii(new) for old, new in zip(samples, chunk.columns, strict=True)]
                if len(chunk.lines):
                    yield chunk
        if wants_sample:
            self._expected.warn(self._encoding.warning(self.path, next(filter(None, samples), "")))
        self._is_checked = True
        self._num_later_comments = reader.num_comments
        has_top = self.has_header or self._layout.num_titles or self._num_comments
        self.body_lines = range(self._layout.lines_before_data + 1 if has_top else 1, reader.lines_read + 1)

    def _form(self) -> str:
        delimiter = self._layout.delimiter
        return f"separated by {_DELIMITER_NAMES.get(delimiter, delimiter)}" if self._layout.width > 1 else ""

    def _parse_regular(self, block: str, columns: Sequence[int]) -> list[pa.Array] | None:
        """None unless each line is one row of the table's width, so that both readers would agree."""
        delimiter = self._layout.delimiter
        if delimiter == WHITESPACE:
            block = block.replace("\t", " ")
        if self._is_irregular(block):
            return None
        names = list(map(str, range(self._layout.width)))
        content = block.encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
                pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.large_string()),
                    include_columns=[names[column] for column in sorted({0, *columns})],
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if table.num_rows != content.count(b"\n"):
            return None
        may_be_padded = not block.isascii() or any(space in block for space in " \t\v\f" if space != delimiter)
        cells = {name: column.chunk(0) for name, column in zip(table.column_names, table.columns, strict=True)}
        if may_be_padded or '"' in block:
            cells = {name: pc.utf8_trim_whitespace(column) for name, column in cells.items()}
        if mask_of(pc.equal(pc.binary_length(cells["0"]), 0)).any():
            return None
        return [cells[names[column]] for column in columns]

    def _is_irregular(self, block: str) -> bool:
        signs = ["\n#", "\n%", "\n ", *([f"\n{self._header_line}"] if self._header_line else [])]
        if self._layout.delimiter == WHITESPACE:
            signs += ["  ", " \n"]
        elif '"' in block:
            signs.append(f"{self._layout.delimiter} ")
        last_line = block[block.rfind("\n", 0, -1) + 1 :]
        if '"' in last_line and self._leaves_quote_open(last_line):
            return True
        # One character is found many times faster than several, and most signs hold one that the block lacks.
        return any(map(f"\n{block}".__contains__, (sign for sign in signs if all(c in block for c in set(sign)))))

    def _leaves_quote_open(self, line: str) -> bool:
        try:
            list(RecordReader(self.path, self._layout.delimiter).records([line]))
        except InputError:
            return True
        return False

    def _from_records(self, records: Iterable[Record], columns: Sequence[int]) -> Chunk:
        width, header = self._layout.width, self._layout.header
        cells_of_column: list[list[str]] = [[] for _ in columns]
        lines = []
        id_columns = columns[: self._expected.least_columns]
        for line, cells in records:
            if len(cells) != width and (len(cells) < width or any(cells[width:])):
                if cells[0].startswith(("#", "%")):
                    continue
                cells = self._padded(line, cells)
            if header is None or cells[0] != header[0] or cells[:width] != header:
                if not self._is_checked and "\n" in "".join(cells):
                    self._check_quotes(line, cells, id_columns)
                lines.append(line)
                for kept, column in zip(cells_of_column, columns, strict=True):
                    kept.append(cells[column])
        return Chunk([pa.array(kept, pa.large_string()) for kept in cells_of_column], np.array(lines, np.int64))

    def _padded(self, line: int, cells: list[str]) -> list[str]:
        width = self._layout.width
        problem = f"{self.path}, line {line}: {len(cells)} cell(s), but the table has {width} columns"
        # Between spaces, the empty cell could be any.
        may_pad = self._expected.pads_rows and self.has_header and self._layout.delimiter != WHITESPACE
        if not (may_pad and 1 < len(cells) < width):
            raise InputError(f"{problem}; complete the row, or quote cells that hold the delimiter.")
        if not self._has_short_rows:
            self._has_short_rows = True
            self._expected.warn(f"{problem}; in this row and any like it, the last cells are taken as empty")
        return cells + [""] * (width - len(cells))

    def _check_quotes(self, line: int, cells: list[str], id_columns: Sequence[int]) -> None:
        """Looks for rows that two stray quotes have made into one cell. Only text that is no id may mean that."""
        for column, cell in enumerate(cells):
            if "\n" not in cell or not self._may_have_stray_quotes:
                continue
            rows = list(filter(str.strip, cell.split("\n")))
            if self._layout.delimiter == WHITESPACE:
                num_delimiters = len(cell.split()) - len(rows)
            else:
                num_delimiters = cell.count(self._layout.delimiter)
            problem = f'{self.place(line)}: a quote (") makes {len(rows)} lines into the one cell {shown(cell)}'
            if column in id_columns and num_delimiters >= max(self._layout.width - 1, 1):
                raise InputError(f'{problem}; remove the quotes, or put each such id in quotes, with its own as "".')
            if num_delimiters == (len(cells) - 1) * (len(rows) - 1) and not self._has_warned_of_quotes:
                self._has_warned_of_quotes = True
                self._expected.warn(f"{problem}; if those are rows, remove the quotes")
