"""Matrix Market files, read by SciPy."""

import re
from pathlib import Path

import scipy.io
import scipy.sparse

from fast_trainer.core._errors import InputError, shown
from fast_trainer.core._files import check_room
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.graph_files._contents import Contents, check_adjacency_shape, from_matrix
from fast_trainer.importers.graph_files._source import blaming, text_blocks

MAX_ENTRIES = 100_000_000
_NAME = "Matrix Market"
_BANNER = re.compile(
    r"\s*%+ *MatrixMarket\s+matrix\s+(coordinate|array)\s+(real|double|integer|unsigned-integer|complex|pattern)"
    r"\s+(general|symmetric|skew-symmetric|hermitian)\b",
    re.IGNORECASE,
)
_COMMENT = re.compile(r"^[ \t]*+%.*|^[ \t]+$", re.MULTILINE)
_NUMBER = r"-?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?|(?i:inf|infinity|nan))"


def read_matrix_market(path: Path, size: int, job: ImportJob) -> Contents:
    check_room(size, job.scratch, f"Reading {path}")
    copy = job.scratch / "matrix.mtx"
    field, symmetry = _write_checked_copy(path, size, copy, job)
    with blaming(path, _NAME):
        matrix = scipy.io.mmread(copy)
    copy.unlink()
    undirected = symmetry in ("symmetric", "hermitian")
    if not scipy.sparse.issparse(matrix):
        matrix = scipy.sparse.tril(matrix) if undirected else scipy.sparse.coo_matrix(matrix)
    return from_matrix(matrix, field == "real", undirected, job)


def _write_checked_copy(path: Path, size: int, copy: Path, job: ImportJob) -> tuple[str, str]:
    """Copies the file for SciPy, line for line, and returns its field and its symmetry.

    SciPy trusts the size line, and ignores whatever follows a number, so that it would read `2,5` as 2.
    """
    blocks = text_blocks(path, job)
    block = next(blocks, "")
    banner = _BANNER.match(block)
    if banner is None:
        raise InputError(
            f"{path} must start with a line such as `%%MatrixMarket matrix coordinate real general`, which says "
            "whether it has values (real or pattern) and lists both halves (general or symmetric); add or correct it."
        )
    layout, field, symmetry = map(str.lower, banner.groups())
    field = field if field in ("pattern", "complex") else "real"
    cells = ["[0-9]++"] * 2 * (layout == "coordinate") + [_NUMBER] * {"pattern": 0, "real": 1, "complex": 2}[field]
    entry = r"[ \t]++".join(cells)
    good_lines = re.compile(rf"(?:[ \t]*+(?:{entry}[ \t]*+)?\n)*+")
    # The table importer adds the mirror half of a symmetric list, so that `--undirected` cannot double it.
    declared = "general" if layout == "coordinate" and symmetry != "skew-symmetric" else symmetry
    line, has_size = 1, False
    with copy.open("w", encoding="ascii") as file:
        file.write(f"%%MatrixMarket matrix {layout} {field} {declared}")
        while block:
            block, start = _COMMENT.sub("", block).replace(" +", " "), 0
            if not has_size and (found := re.search(r"\S.*", block)):
                _check_size_line(
                    f"{path}, line {line + block.count(chr(10), 0, found.start())}", found[0], layout, size
                )
                has_size, start = True, found.end()
            end = good_lines.match(block, start).end()  # type: ignore[union-attr]
            if end < len(block):
                number, text = line + block.count("\n", 0, end), block[end:].partition("\n")[0]
                raise InputError(
                    f"{path}, line {number}: {shown(text)} is not an entry of a {layout} {field} matrix, which is "
                    f"{len(cells)} plain number(s) with spaces between them; correct it, or the file's first line."
                )
            file.write(block)
            line, block = line + block.count("\n"), next(blocks, "")
    if not has_size:
        raise InputError(f"{path} has no size line, so it is truncated; fetch it again.")
    return field, symmetry


def _check_size_line(place: str, text: str, layout: str, size: int) -> None:
    wanted = ("rows", "columns", "entries")[: 3 if layout == "coordinate" else 2]
    if not re.fullmatch(r"[ \t]+".join(["[0-9]{1,18}"] * len(wanted)) + r"[ \t]*", text):
        raise InputError(f"{place}: {shown(text)} must be the size line, with the numbers of {', '.join(wanted)}.")
    rows, columns, *listed = map(int, text.split())
    entries = listed[0] if listed else rows * columns
    if entries > MAX_ENTRIES:
        raise InputError(
            f"{place}: the matrix has {entries:,} entries; the limit for {_NAME} is {MAX_ENTRIES:,}. "
            "Write its edges as a CSV or Parquet table, which is streamed."
        )
    if entries > size:
        raise InputError(f"{place}: the file is too short for {entries:,} entries, so it is truncated; fetch it again.")
    check_adjacency_shape(f"{place}: the matrix", rows, columns, entries)
