"""A text file's characters and records, whatever its compression, encoding and line ends."""

import codecs
import contextlib
import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from fast_trainer.core._errors import InputError, first_line

MAX_LINE_CHARS = 16 << 20
WHITESPACE = " "
"""As a delimiter: any run of spaces and tabs."""
GZIP_MAGIC = b"\x1f\x8b"

_FALLBACK = "fast-trainer-windows-1252"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2; unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
}
_COMMENT = re.compile(r"\s*[#%]([\s#%]|$)")


def _as_windows_1252(error: Any) -> tuple[str, int]:
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error(_FALLBACK, _as_windows_1252)
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))


def _encoding(path: Path, start: bytes) -> str:
    for magic, problem in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {problem}.")
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    for zeros, encoding in ((start[1::2], "utf-16-le"), (start[::2], "utf-16-be")):
        if len(zeros) > 1 and zeros.count(0) > len(zeros) / 2:
            return encoding
    return "utf-8-sig"


class TextStream:
    """Line ends come out as `\\n`. Bytes that are not UTF-8 are read as Windows-1252."""

    def __init__(self, path: Path, raw: io.BufferedReader) -> None:
        self.path, self._raw = path, raw
        binary: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
        encoding = _encoding(path, binary.peek(512)[:512])
        self._text = io.TextIOWrapper(binary, encoding, _FALLBACK if encoding == "utf-8-sig" else "strict")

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
def open_text(path: Path) -> Iterator[TextStream]:
    try:
        with path.open("rb") as raw:
            yield TextStream(path, raw)
    except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"{path} is truncated or damaged ({first_line(error)}).") from error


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
