"""Settles the one encoding in which a whole text file is read."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from fast_trainer.core._errors import InputError, first_line, shown

GZIP_MAGIC = b"\x1f\x8b"
MAX_LINE_CHARS = 16 << 20
_SCAN_CHARS = 1 << 18
_UTF8_PAIR = re.compile("[\xc2-\xf4][\x80-\xbf]")


class TextEncoding(NamedTuple):
    """A text encoding names the codec of a file, and how bytes that do not fit it are handled."""

    name: str
    errors: str = "strict"
    doubtful_line: str = ""
    """Where the encoding may be the wrong one, the first line that is not ASCII."""

    def warning(self, path: Path, sample: str = "") -> str:
        sample = shown(sample or self.doubtful_line)
        if self.errors == "strict":
            return f"{path} looks like UTF-8, but --encoding reads it as {self.name}, as in {sample}; check that"
        return (
            f"{path} is not UTF-8, so it was read as Windows-1252, as in {sample}; if that is garbled, "
            "pass --encoding cp1251, shift-jis, gbk or whichever it has"
        )


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[tuple[Any, io.BufferedReader]]:
    """Opens a file that may be gzipped. Gives its content, and the stored file, whose position shows progress."""
    try:
        with path.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw, raw
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is truncated or damaged ({first_line(error)}).") from error


def find_encoding(path: Path, stated: str | None = None) -> TextEncoding:
    """Returns the encoding of a file. `stated` is the user's `--encoding`, which yields only to a certain sign."""
    stated = stated and _codec_name(stated)
    with open_bytes(path) as (content, _):
        start = content.read(1 << 16)
    # The standard library knows UTF-16 and UTF-32 by a mark, or by the zeros beside an ASCII character.
    for sign in (start, start[max(start.find(b"\n"), 0) & ~1 :]):
        if (name := json.detect_encoding(sign)) != "utf-8":
            return TextEncoding(name)

    line = next((line for block in _blocks_beyond_ascii(path) for line in _lines_beyond_ascii(block)), b"")
    if not line:
        return TextEncoding(stated or "utf-8")
    from bs4.dammit import UnicodeDammit  # Most tables are ASCII, and need not wait for this import.

    is_utf8 = UnicodeDammit(line, ["utf-8", "windows-1252"]).original_encoding == "utf-8"
    if stated:
        return TextEncoding(stated, "strict", line.decode(stated, "replace") if is_utf8 and "utf" not in stated else "")
    # A file that is partly UTF-8 is read as UTF-8, so that it is refused at the first line that is not.
    if is_utf8 or _has_utf8_line(path):
        return TextEncoding("utf-8")
    # Five bytes have no letter in Windows-1252. Escaping them keeps distinct ids distinct.
    return TextEncoding("cp1252", "backslashreplace", line.decode("cp1252", "backslashreplace"))


def undecodable(path: Path, encoding: TextEncoding) -> InputError:
    """Returns the refusal of a file that does not fit its encoding, with the first line that does not."""
    place = str(path)
    with open_bytes(path) as (one, _), open_bytes(path) as (other, _), contextlib.suppress(UnicodeError):
        marked = io.TextIOWrapper(one, encoding.name, "replace")
        cleaned = io.TextIOWrapper(other, encoding.name, "ignore")
        for number in count(1):
            if (line := marked.readline(MAX_LINE_CHARS)) != cleaned.readline(MAX_LINE_CHARS):
                place = f"{path}, line {number}: {shown(line.strip())}"
                break
            if not line:
                break
    return InputError(
        f"{place} is not {encoding.name.removesuffix('-sig').upper()} text. If the file is truncated, damaged or "
        "joined from files in different encodings, save it again as UTF-8; otherwise name its encoding with --encoding."
    )


def _codec_name(stated: str) -> str:
    try:
        "a".encode(stated).decode(stated, "replace")
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding is {shown(stated)}, but must be an encoding such as utf-8, cp1251, shift-jis or gbk."
        ) from None
    return codecs.lookup(stated).name


def _blocks_beyond_ascii(path: Path) -> Iterator[str]:
    """Yields the blocks of whole lines that are not all ASCII, with one character for each byte."""
    with open_bytes(path) as (content, _):
        text = io.TextIOWrapper(content, "latin-1", newline="")
        while block := text.read(_SCAN_CHARS) + text.readline(MAX_LINE_CHARS):
            if not block.isascii():
                yield block
            if not block.endswith(("\n", "\r")):
                return


def _lines_beyond_ascii(block: str) -> Iterator[bytes]:
    return (line for line in block.encode("latin-1").splitlines() if not line.isascii())


def _has_utf8_line(path: Path) -> bool:
    blocks = filter(_UTF8_PAIR.search, _blocks_beyond_ascii(path))
    return any(line.decode(errors="ignore").encode() == line for block in blocks for line in _lines_beyond_ascii(block))
