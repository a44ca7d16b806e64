"""Recognises a file by its content, since names mislead."""

import gzip
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np

from fast_trainer.core._errors import InputError, first_line
from fast_trainer.data._arrays import map_npy
from fast_trainer.importers.tables._parquet_table import ParquetTable
from fast_trainer.importers.tables._table import Expectation, Table
from fast_trainer.importers.tables._text_stream import GZIP_MAGIC
from fast_trainer.importers.tables._text_table import TextTable

NPY_MAGIC = b"\x93NUMPY"
# With the byte that follows the magic, so that a text may start with the same letters.
_PARQUET_MAGICS = (b"PAR1\x15", b"PAR1\x00")


def _unpacked(path: Path, scratch: Path, magics: tuple[bytes, ...]) -> tuple[Path, bytes]:
    """The file and its first bytes. A gzipped file that starts with one of `magics` is unpacked."""
    if not path.is_file():
        problem = "is not a regular file; it may have to be read twice" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}.")
    with path.open("rb") as file:
        start = file.read(8)
    if not start.startswith(GZIP_MAGIC):
        return path, start
    try:
        with gzip.open(path) as packed:
            start = packed.read(8)
            if not start.startswith(magics):
                return path, start
            with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
                copy.write(start)
                shutil.copyfileobj(packed, copy)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is truncated or damaged ({first_line(error)}).") from error
    return Path(copy.name), start


def is_parquet(path: Path, scratch: Path) -> bool:
    return path.suffix.lower() == ".parquet" or _unpacked(path, scratch, ())[1].startswith(_PARQUET_MAGICS)


def map_if_array(path: Path, scratch: Path) -> np.ndarray | None:
    stored_at, start = _unpacked(path, scratch, (NPY_MAGIC,))
    if start.startswith(NPY_MAGIC) or path.suffix.lower() == ".npy":
        return map_npy(stored_at)
    return None


def open_table(path: Path, scratch: Path, expected: Expectation) -> Table:
    stored_at, start = _unpacked(path, scratch, _PARQUET_MAGICS)
    if start.startswith(NPY_MAGIC):
        raise InputError(f"{path} is a NumPy array, but a table is needed here; save it in an .npz file or as CSV.")
    if is_parquet(path, scratch):
        return ParquetTable(path, stored_at, expected)
    return TextTable(path, expected)
