"""Excel and OpenDocument workbooks. A sheet is copied to CSV, so that it is read exactly as that CSV would be."""

import bisect
import contextlib
import csv
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.importers.tables._table import Expectation, plain_name
from fast_trainer.importers.tables._text_table import TextTable

MAX_WORKBOOK_BYTES = 100 << 20
MAX_UNPACKED_BYTES = 512 << 20
MAX_SHEET_CELLS = 20_000_000
_ZIP_MAGIC, _XLS_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
WORKBOOK_MAGICS = (_ZIP_MAGIC, _XLS_MAGIC)

_MAIN_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
# A cell that only has a style closes at once, and takes no room.
_FILLED_CELL = re.compile(rb"""[<:]c\s[^<>]*?\br=["']([A-Z]{1,3})([0-9]{1,9})["'][^<>]*(?<!/)>""")
_PROSE = ("readme", "about", "instructions")
_SHEET_NAMES = {
    "edges": ("edges", "edge", "edgelist", "links", "relationships", "relations", "ties", "arcs"),
    "nodes": ("nodes", "node", "nodelist", "vertices"),
    "features": ("features", "feature"),
    "labels": ("labels", "label"),
    "parts": ("parts", "partition", "assignment"),
}


def is_workbook(path: Path, start: bytes) -> bool:
    if start.startswith(_ZIP_MAGIC):
        with contextlib.suppress(zipfile.BadZipFile, RuntimeError, ValueError), zipfile.ZipFile(path) as package:
            return not _MAIN_PARTS.isdisjoint(package.namelist())
    return start.startswith(_XLS_MAGIC)


class WorkbookTable(TextTable):
    """A table in one sheet of a workbook."""

    line_word = "row"
    _may_have_stray_quotes = False

    def __init__(self, path: Path, scratch: Path, expected: Expectation) -> None:
        with _refusing_damage(path):
            _check_package(path)
            with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
                sheet = _choose_sheet(path, workbook, expected)
            _check_cells(path, sheet.height * sheet.width)
            rows = sheet.to_python()
        self.sheet = sheet.name
        self._extra_lines: list[int] = []
        """The lines of the copy that only continue a cell."""
        decimal = expected.decimal
        if any(isinstance(cell, float) and cell % 1 for row in rows for cell in row):
            decimal = decimal or "."
        rows_above = sheet.start[0] if sheet.start else 0
        with tempfile.NamedTemporaryFile("w", encoding="utf-8-sig", newline="", dir=scratch, delete=False) as copy:
            copy.write("\n" * rows_above)
            writer = csv.writer(copy, lineterminator="\n")
            for number, row in enumerate(rows, rows_above + 1):
                cells = [_as_text(cell, decimal or ".") for cell in row]
                writer.writerow(cells)
                line = number + len(self._extra_lines)
                self._extra_lines += range(line + 1, line + 1 + "".join(cells).count("\n"))
        super().__init__(path, replace(expected, delimiter=",", decimal=decimal, encoding=None), Path(copy.name))

    def place(self, line: int, column: int | None = None) -> str:
        return super().place(line - bisect.bisect_right(self._extra_lines, line), column)

    def _form(self) -> str:
        return f"sheet {shown(self.sheet)}"


def _as_text(cell: object, decimal: str) -> str:
    """A workbook stores every number as a float, so whole ones lose their fraction here."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**63 else repr(cell).replace(".", decimal)
    return str(cell).replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except BaseException as error:
        is_damage = isinstance(error, CalamineError | zipfile.BadZipFile | zlib.error | EOFError | RuntimeError)
        # A panic in the library's Rust code has no class that could be imported.
        if not (is_damage or isinstance(error, ValueError | OSError) or type(error).__name__ == "PanicException"):
            raise
        raise InputError(f"{path} could not be read as a workbook ({first_line(error)}); save it as CSV.") from error


def _check_package(path: Path) -> None:
    """Checks the limits before the library, which holds a whole sheet in memory, sees the file."""
    if path.stat().st_size > MAX_WORKBOOK_BYTES:
        raise InputError(f"{path} is over {MAX_WORKBOOK_BYTES >> 20} MB, the limit for a workbook; save it as CSV.")
    with path.open("rb") as file:
        if file.read(4) != _ZIP_MAGIC:
            return
    with zipfile.ZipFile(path) as package:
        if sum(part.file_size for part in package.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 20} MB, the limit for a workbook; save it as CSV."
            )
        for part in package.infolist():
            with package.open(part) as file:
                # A part that is longer than it claims fails its checksum here.
                content = file.read(part.file_size + 1)
            if b"<!ENTITY" in content:
                raise InputError(f"{path} declares XML entities, which are not read; save it again, or as CSV.")
            _check_cells(path, _spanned_cells(content))


def _spanned_cells(sheet_xml: bytes) -> int:
    """Returns the size of the rectangle from A1 to the last filled row and column of an Excel sheet."""
    last_row, columns = 0, set()
    for cell in _FILLED_CELL.finditer(sheet_xml):
        columns.add(cell[1])
        last_row = max(last_row, int(cell[2]))
    numbers = (sum((letter - 64) * 26**i for i, letter in enumerate(reversed(name))) for name in columns)
    return last_row * max(numbers, default=0)


def _check_cells(path: Path, count: int) -> None:
    if count > MAX_SHEET_CELLS:
        raise InputError(
            f"{path} has a sheet that spans {count:,} cells; the limit is {MAX_SHEET_CELLS:,}. "
            "Delete any stray cells far from the table, or save it as CSV."
        )


def _choose_sheet(path: Path, workbook: CalamineWorkbook, expected: Expectation) -> CalamineSheet:
    """Takes the sheet of `--sheet`, or the visible one named for its content, or the only one with a table."""
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if expected.sheet is not None:
        for sheet in sheets:
            if sheet.name.strip().casefold() == expected.sheet.strip().casefold():
                return workbook.get_sheet_by_name(sheet.name)
        known = ", ".join(shown(sheet.name) for sheet in sheets)
        raise InputError(f"{path} has no sheet {shown(expected.sheet)} for --sheet; it has {known}.")
    visible = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    named = [name for name in visible if plain_name(name) in _SHEET_NAMES.get(expected.holds, ())]
    if len(named) == 1:
        return workbook.get_sheet_by_name(named[0])
    widths = {name: workbook.get_sheet_by_name(name).width for name in visible}
    filled = [name for name in visible if widths[name]]
    tables = [name for name in filled if widths[name] >= expected.least_columns and plain_name(name) not in _PROSE]
    if len(tables or filled) == 1:
        return workbook.get_sheet_by_name((tables or filled)[0])
    if not filled:
        raise InputError(f"{path} has no rows in any visible sheet.")
    if expected.holds == "edges":
        cure = "choose the edges' with --sheet"
    else:
        cure = f"give the right one the name {shown(expected.holds)}, or save it as a file of its own"
    raise InputError(f"{path} has data in the sheets {', '.join(map(shown, filled))}; {cure}.")
