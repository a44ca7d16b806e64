"""Recognises a file by its content, since names mislead."""

import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

from fast_trainer.core._errors import InputError
from fast_trainer.data._arrays import map_npy
from fast_trainer.importers.tables._encoding import open_bytes
from fast_trainer.importers.tables._other_files import START_BYTES, refuse_other_files
from fast_trainer.importers.tables._parquet_table import ParquetTable
from fast_trainer.importers.tables._table import Expectation, Table
from fast_trainer.importers.tables._text_table import TextTable
from fast_trainer.importers.tables._workbook_table import WORKBOOK_MAGICS, WorkbookTable, is_workbook

NPY_MAGIC = b"\x93NUMPY"
# With the byte that follows the magic, so that a text may start with the same letters.
_PARQUET_MAGICS = (b"PAR1\x15", b"PAR1\x00")
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def _unpacked(path: Path, scratch: Path, magics: tuple[bytes, ...]) -> tuple[Path, bytes]:
    """The file and its first bytes. A gzipped file that starts with one of `magics` is unpacked."""
    if not path.is_file():
        problem = "is not a regular file; it may have to be read twice" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}.")
    with open_bytes(path) as (content, raw):
        start = content.read(START_BYTES)
        if not start.startswith(WORKBOOK_MAGICS):
            refuse_other_files(path, start)
        if content is raw or not start.startswith(magics):
            return path, start
        with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
            copy.write(start)
            shutil.copyfileobj(content, copy)
    return Path(copy.name), start


def _is_parquet(path: Path, start: bytes) -> bool:
    return path.suffix.lower() == ".parquet" or start.startswith(_PARQUET_MAGICS)


def is_text(path: Path, scratch: Path) -> bool:
    start = _unpacked(path, scratch, ())[1]
    return not (_is_parquet(path, start) or start.startswith((NPY_MAGIC, *WORKBOOK_MAGICS)))


def map_if_array(path: Path, scratch: Path) -> np.ndarray | None:
    stored_at, start = _unpacked(path, scratch, (NPY_MAGIC,))
    if start.startswith(NPY_MAGIC) or path.suffix.lower() == ".npy":
        return map_npy(stored_at)
    return None


def open_table(path: Path, scratch: Path, expected: Expectation) -> Table:
    stored_at, start = _unpacked(path, scratch, _PARQUET_MAGICS)
    if start.startswith(NPY_MAGIC):
        raise InputError(f"{path} is a NumPy array, but a table is needed here; save it in an .npz file or as CSV.")
    if is_workbook(path, start):
        return WorkbookTable(path, scratch, expected)
    refuse_other_files(path, start)
    if _is_parquet(path, start):
        return ParquetTable(path, stored_at, expected)
    if _JSON_OBJECT.match(start):
        raise InputError(f"{path} is JSON, but a table is needed here; save it as CSV.")
    if expected.sheet is not None:
        raise InputError(f"--sheet goes only with a workbook or a .mat file, which {path} is not.")
    return TextTable(path, expected)
