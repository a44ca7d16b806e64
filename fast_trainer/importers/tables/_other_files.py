"""Refuses, by name, the files that people pass in place of a table."""

import re
from pathlib import Path

from fast_trainer.core._errors import InputError

START_BYTES = 512
_EXPORT = "save its table as CSV"
_UNPACK = "unpack it, or use gzip"
_KINDS = {
    rb"version https://(git-lfs|hawser)\.": "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`",
    rb"(/|(\.\./)*\.git/)annex/objects/": "a git-annex pointer, not the file itself; fetch that with `git annex get`",
    rb"%PDF-\d": f"a PDF document; {_EXPORT}",
    rb"\{\\rtf": f"an RTF document; {_EXPORT}",
    rb"(?i)\s*(<[?!](?!doctype html)[^>]*>\s*)*<(!doctype html|html[\s>]|head>|body[\s>]|table[\s>])": (
        f"an HTML page; download the raw file that it shows, or {_EXPORT}"
    ),
    rb"\s*<\?xml\s": f"an XML document; {_EXPORT}",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{0,8}[\0\x80-\xff]|II\*\0|MM\0\*|RIFF....WEBP": f"an image; {_EXPORT}",
    rb"PK\x03\x04|PK\x05\x06": "a zip archive, and no workbook or a damaged one; unpack it, or save it as CSV",
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ][0 ][0\0]": "an archive (tar, 7z or RAR); unpack it",
    rb"\xfd7zXZ": f"compressed with xz; {_UNPACK}",
    rb"BZh\d1AY": f"compressed with bzip2; {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"compressed with zstd; {_UNPACK}",
    rb"SQLite format 3\0": f"an SQLite database; {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file; {_EXPORT}",
    rb"ARROW1\0": "an Arrow or Feather file; save it as Parquet",
    rb"\x80[\x02-\x05]": f"a Python pickle; {_EXPORT}",
}


def refuse_other_files(path: Path, start: bytes) -> None:
    """Raises if `start`, the first `START_BYTES` of the file, shows a known kind of file that is no table."""
    for pattern, kind in _KINDS.items():
        if re.match(pattern, start.removeprefix(b"\xef\xbb\xbf"), re.DOTALL):
            raise InputError(f"{path} is {kind}.")
