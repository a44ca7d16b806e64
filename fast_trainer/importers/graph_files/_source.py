"""A graph file's bytes or text, up to its reader's size limit."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fast_trainer.core._errors import InputError, first_line
from fast_trainer.core._files import check_room
from fast_trainer.importers._job import ImportJob
from fast_trainer.importers.tables import _encoding

BLOCK_BYTES = 1 << 20


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == _encoding.GZIP_MAGIC


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    with _encoding.open_bytes(path) as (content, _):
        yield content


def too_large(path: Path, format_name: str, limit: int) -> InputError:
    return InputError(
        f"{path} holds over {limit >> 20:,} MB once unpacked, which is the limit for {format_name}; "
        "write its edges and nodes as CSV or Parquet tables, which are streamed."
    )


def checked_size(path: Path, format_name: str, limit: int) -> int:
    """Returns the file's unpacked size, and raises as soon as that is known to be over `limit`."""
    size = path.stat().st_size
    if size <= limit and is_gzipped(path):
        with open_bytes(path) as file:
            size = file.seek(limit + 1)
    if size > limit:
        raise too_large(path, format_name, limit)
    return size


def unpacked(path: Path, size: int, job: ImportJob) -> Path:
    """Returns `path`, or an unpacked copy if it is gzipped."""
    if not is_gzipped(path):
        return path
    check_room(size, job.scratch, f"Unpacking {path}")
    with open_bytes(path) as packed, (job.scratch / "unpacked").open("wb") as copy:
        shutil.copyfileobj(packed, copy)
    return job.scratch / "unpacked"


def text_blocks(path: Path, job: ImportJob) -> Iterator[str]:
    """Yields the file's text in blocks of whole lines."""
    with job.open_text(path) as stream:
        yield from iter(lambda: stream.block(BLOCK_BYTES), "")


@contextlib.contextmanager
def blaming(place: Path | str, format_name: str) -> Iterator[None]:
    """Rewords a library's failure, since these parsers raise all kinds of errors on a malformed file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)[:200].rstrip('.')}"
        raise InputError(
            f"{place} could not be read as {format_name} ({cause}); correct it or export it again."
        ) from error
