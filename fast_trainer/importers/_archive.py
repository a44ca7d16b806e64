"""Zip archives and `.npz` files, unpacked safely."""

import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np

from fast_trainer.core._errors import InputError, first_line
from fast_trainer.core._files import check_room
from fast_trainer.data._arrays import CHUNK_BYTES, map_npy

_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


def unpack(archive: Path, folder: Path) -> None:
    """Extracts a zip archive. zipfile verifies each member's checksum, and keeps every member inside `folder`."""
    try:
        with zipfile.ZipFile(archive) as members:
            check_room(sum(member.file_size for member in members.infolist()), folder, f"Unpacking {archive}")
            members.extractall(folder)
    except _ARCHIVE_ERRORS as error:
        raise InputError(f"{archive} is damaged ({first_line(error)}); delete it to download it again.") from error


class NpzArchive:
    """This reads an `.npz` file of any size, by unpacking each array to disk and mapping it. It never unpickles."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self._scratch = path, scratch
        try:
            with zipfile.ZipFile(path) as archive:
                self._members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        except _ARCHIVE_ERRORS as error:
            raise InputError(f"{path} is truncated or not an .npz file ({first_line(error)}).") from error

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def find(self, *names: str) -> str | None:
        """Returns the first of `names` that the archive holds, or None."""
        return next((name for name in names if name in self._members), None)

    def label(self, name: str) -> str:
        return f"{self.path}: {name}"

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._members:
            raise InputError(f"{self.path} has no array {name!r}; it has {', '.join(self.names[:20])}.")
        check_room(self._members[name].file_size, self._scratch, f"Unpacking {self.label(name)}")
        with tempfile.NamedTemporaryFile(dir=self._scratch, suffix=".npy") as unpacked:
            try:
                with zipfile.ZipFile(self.path) as archive, archive.open(self._members[name]) as member:
                    shutil.copyfileobj(member, unpacked, CHUNK_BYTES)
            except _ARCHIVE_ERRORS as error:
                raise InputError(f"{self.label(name)} is damaged ({first_line(error)}).") from error
            unpacked.flush()
            try:
                return map_npy(Path(unpacked.name))
            except InputError as error:
                raise InputError(
                    f"{self.label(name)} is damaged or holds pickled objects, which are never loaded; "
                    "save it as a plain array."
                ) from error
