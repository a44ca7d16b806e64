"""A text file's characters and records, whatever its compression, encoding and line ends."""

import contextlib
import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fast_trainer.core._errors import InputError
from fast_trainer.importers.tables._encoding import MAX_LINE_CHARS, TextEncoding, find_encoding, open_bytes, undecodable

WHITESPACE = " "
"""As a delimiter: any run of spaces and tabs."""
_COMMENT = re.compile(r"\s*[#%]([\s#%]|$)")

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))


class TextStream:
    """A text stream gives a file's characters, with every line end as `\\n`."""

    def __init__(self, path: Path, text: io.TextIOWrapper, raw: io.BufferedReader) -> None:
        self.path, self._text, self._raw = path, text, raw

    @property
    def bytes_read(self) -> int:
        return self._raw.tell()

    def read(self, chars: int) -> str:
        return self._text.read(chars)

    def block(self, chars: int) -> str:
        """At least `chars` characters, up to the end of a line; nothing at the end of the file."""
        block = self._text.read(chars)
        if not block.endswith("\n"):
            block += self._text.readline(MAX_LINE_CHARS + 1)
        if len(block) - block.rfind("\n", 0, -1) - 2 > MAX_LINE_CHARS - (not block.endswith("\n")):
            raise InputError(f"{self.path} has a line of over {MAX_LINE_CHARS:,} characters, which is the limit.")
        if "\0" in block:
            raise InputError(f"{self.path} holds zero bytes, so it is damaged or not a text table.")
        return block if block.endswith("\n") or not block else block + "\n"

    def lines(self) -> Iterator[str]:
        return iter(lambda: self.block(0), "")


@contextlib.contextmanager
def open_text(path: Path, encoding: TextEncoding | None = None) -> Iterator[TextStream]:
    encoding = encoding or find_encoding(path)
    try:
        with open_bytes(path) as (content, raw):
            yield TextStream(path, io.TextIOWrapper(content, encoding.name, encoding.errors), raw)
    except UnicodeError as error:
        raise undecodable(path, encoding) from error


class Record(NamedTuple):
    """One row's cells, and the line on which it is found."""

    line: int
    cells: list[str]


def is_comment(line: str) -> bool:
    """`# text` is a comment, but `#tag` may be an id."""
    return _COMMENT.match(line) is not None


class RecordReader:
    """Reads a record at a time, without blank rows and comments."""

    def __init__(self, path: Path, delimiter: str) -> None:
        self.lines_read = self.num_comments = 0
        self._path, self._delimiter = path, delimiter

    def records(self, lines: Iterable[str], overflow: Iterable[str] = ()) -> Iterator[Record]:
        """`overflow` is read only to finish a quoted cell that goes on past `lines`."""
        lines = iter(lines)
        for line in lines:
            self.lines_read += 1
            number = self.lines_read
            if is_comment(line):
                self.num_comments += 1
                continue
            if '"' in line:
                cells = self._quoted_cells(line, chain(lines, overflow))
            elif self._delimiter == WHITESPACE:
                cells = [cell for cell in line.replace("\t", " ").strip().split(" ") if cell]
            else:
                cells = line.split(self._delimiter)
            cells = list(map(str.strip, cells))
            if any(cells) and cells != ["\x1a"]:
                yield Record(number, cells)

    def _quoted_cells(self, line: str, following: Iterator[str]) -> list[str]:
        taken = [line.replace("\t", " ").strip() + "\n" if self._delimiter == WHITESPACE else line]

        def lines() -> Iterator[str]:
            yield taken[0]
            for more in following:
                taken.append(more)
                yield more
            taken.append("")

        try:
            cells = next(csv.reader(lines(), delimiter=self._delimiter, skipinitialspace=True))
            if len(taken) > 1:
                # A stray quote swallows the rows after it, which only a strict reading notices.
                next(csv.reader(taken, delimiter=self._delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise InputError(
                f'{self._path}, line {self.lines_read}: a quote (") is never closed; close it, or write it as "".'
            ) from error
        self.lines_read += len(taken) - 1
        return cells
