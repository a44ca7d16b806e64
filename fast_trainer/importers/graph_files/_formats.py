"""Recognises a graph file by how it starts, since names mislead."""

import pkgutil
import re
from pathlib import Path
from typing import NamedTuple

from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.graph_files._contents import Contents
from fast_trainer.importers.graph_files._source import checked_size, open_bytes

_START_BYTES = 1 << 16
_COMMENTS = rb"(?:\s++|[%#][^\r\n]*+)*+"


class GraphFormat(NamedTuple):
    """A graph format has a reader, a size limit, and patterns for the start of its files."""

    name: str
    reader: str
    """The reader is imported only when it is needed, so that tables do not wait for SciPy or networkx."""
    max_bytes: int
    start: bytes
    suffixes: tuple[str, ...] = ()
    start_with_suffix: bytes = rb"(?!)"
    """A file that has one of `suffixes` may also start like this."""

    def read(self, path: Path, job: ImportJob) -> Contents:
        size = checked_size(path, self.name, self.max_bytes)
        contents: Contents = pkgutil.resolve_name(f"{__package__}.{self.reader}")(path, size, job)
        return contents


FORMATS = (
    GraphFormat(
        "Matrix Market",
        "_matrix_market:read_matrix_market",
        4 << 30,
        rb"[^\r\n%]{0,3}\s*+%+ *MatrixMarket",
        (".mtx", ".mm"),
        _COMMENTS + rb"([0-9]++)[ \t]++\1[ \t]++[0-9]++\s|(?s:.*?)%%MatrixMarket",
    ),
    GraphFormat(
        "GraphML",
        "_graphml:read_graphml",
        256 << 20,
        rb"\s*+(?=<)(?s:.*?)<(?:!DOCTYPE\s+|\w+:)?graphml[\s>\[]",
        (".graphml",),
        rb"\s*+<[?!]",
    ),
    GraphFormat(
        "GML",
        "_gml:read_gml",
        128 << 20,
        rb'(?:%s\w++[ \t]++(?:"[^"]*+"|[0-9.]++))*+%sgraph\s*+\[\s*+(?:[#\]]|\w++[\s\[])' % (_COMMENTS, _COMMENTS),
        (".gml",),
        rb"(?s:.*?)\bgraph\s*+\[",
    ),
    GraphFormat(
        "Pajek",
        "_pajek:read_pajek",
        64 << 20,
        _COMMENTS + rb"(?:\*network\b[^\r\n]*+" + _COMMENTS + rb")?\* *vertices\s++[0-9]",
        (".net", ".paj"),
        rb"(?s:.*?)\* *(?:vertices|arcs|edges)",
    ),
    GraphFormat(
        "MATLAB",
        "_matlab:read_matlab",
        2 << 30,
        rb"MATLAB [0-9.]+ MAT-file",
        (".mat",),
        rb"\x89HDF|# Created by Octave|(?s:.{0,5})[\x01-\x08]",
    ),
)


def graph_format(path: Path) -> GraphFormat | None:
    """Returns the file's format, or None for what may be a table."""
    if not path.is_file():
        return None
    with open_bytes(path) as file:
        # The patterns are ASCII, so without zero bytes and a byte-order mark they match in any encoding.
        start = file.read(_START_BYTES).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    by_content = (known for known in FORMATS if re.match(known.start, start, re.IGNORECASE))
    named = (known for known in FORMATS if suffix in known.suffixes)
    by_name = (known for known in named if re.match(known.start_with_suffix, start, re.IGNORECASE))
    return next(by_content, None) or next(by_name, None)
