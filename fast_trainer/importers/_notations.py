"""Reads cells that hold dates, amounts, lists or vectors, in the notations that people write them in."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fast_trainer.core._errors import InputError, first_line, shown
from fast_trainer.importers.tables._cells import NO_VALUE, as_numbers, as_texts, is_any_of, mask_of
from fast_trainer.importers.tables._table import Table

LIST_SEPARATORS = ("|", ";", ",")
"""The first of these that occurs in a column separates its items."""
DATE_FORMATS = (
    "ISO8601",
    *(mark.join(order) for mark in "/.-" for order in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"))),
    *(form.replace("%b", month) for form in ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y") for month in ("%b", "%B")),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_DATE = (
    r"^(\d{4}-\d\d$|(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})"
    r"|\d\d?[ -]\pL{3,9}[ -](\d\d|\d{4})|\pL{3,9} \d\d?, \d{4})($|[ T]\d))"
)
ZONE = r":\d\d(\.\d+)? ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)$"
"""This matches a time of day that ends with its zone."""
_UNIT = r"[A-Z]{0,2}\p{Sc}|%|USD|EUR|GBP|JPY|CHF|CNY|INR|CAD|AUD"
_SPACES = " \u00a0\u202f"
_AMOUNT = (
    rf"^(?P<open>\(?)(?P<sign>[-+\x{{2212}}]?)(?P<before>{_UNIT})?[{_SPACES}]?(?P<inner>-?)"
    rf"(?P<digits>[.,]?\d(?:[\d.,'\x{{2019}}{_SPACES}]*\d)?)[{_SPACES}]?(?P<after>{_UNIT})?(?P<close>\)?)$"
)
_VECTOR = r"(?i)^\[([-+\d.e,\s]|nan)*\.([-+\d.e,\s]|nan)*\]$"
_SAMPLE_CELLS = 200
_BETWEEN_ITEMS = "\x1f"


def _cells(column: pa.Array) -> pa.Array:
    """Returns the texts, with null for `NA` and the other ways to write a gap."""
    texts = as_texts(column)
    return pc.if_else(is_any_of(texts, NO_VALUE), None, texts)


def apparent_kind(column: pa.Array, decimal: str, date_format: str | None = None) -> str | None:
    """Judges by its first cells whether a column holds a date, amount, list, vector or `other`; None if it is empty."""
    if pa.types.is_large_list(column.type):
        values = column.type.value_type
        if pa.types.is_integer(values):
            # Counts all have one length, while lists of ids do not.
            lengths = set(pc.unique(pc.list_value_length(column)).to_pylist()) - {None, 0}
            return "vector" if len(lengths) == 1 else "list" if lengths else None
        return "list" if pa.types.is_large_string(values) else "vector"
    is_text = pa.types.is_large_string(column.type)
    if not (is_text or date_format):
        return "other"
    sample = _cells(column[:_SAMPLE_CELLS]).drop_null()
    sample = sample if len(sample) == _SAMPLE_CELLS else _cells(column).drop_null()[:_SAMPLE_CELLS]
    if len(sample) == 0:
        return None
    if date_format and np.isfinite(as_days(sample, date_format)).all():
        return "date"
    words = sample.filter(as_numbers(sample, decimal)[1])
    words = words if len(words) else column.filter(as_numbers(column, decimal)[1])[:_SAMPLE_CELLS]
    if len(words) == 0:
        return "other"
    if are_amounts(words).any() and are_amounts(sample).mean() > 0.5:
        return "amount"
    for kind, pattern, share in (("date", _DATE, 0.5), ("vector", _VECTOR, 0.5), ("list", r"[|;]|^\[", 0.1)):
        if pc.match_substring_regex(sample, pattern).true_count >= share * len(sample):
            return kind
    return "other"


def as_days(column: pa.Array, date_format: str) -> np.ndarray:
    """Returns days since 1970 in UTC, or NaN for a cell that is not in this format."""
    return (as_moments(column, date_format) - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def as_times(column: pa.Array, date_format: str) -> np.ndarray:
    """Reads the cells of a time column, which may also spell out their zone as UTC or GMT."""
    if date_format != "ISO8601":
        return as_moments(column, date_format)
    texts = pc.replace_substring_regex(as_texts(column), r" ?(UTC|GMT)$", "Z")
    moments, has_zone = np.empty(len(texts), "datetime64[us]"), mask_of(pc.match_substring_regex(texts, ZONE))
    # Some versions of pandas give a time without a zone the zone of the one before it.
    for rows, zone in ((has_zone, "UTC"), (~has_zone, None)):
        try:
            # Arrow is far faster, but knows only the strictest spellings.
            moments[rows] = texts.filter(rows).cast(pa.timestamp("us", zone)).to_numpy()
        except pa.ArrowInvalid:
            moments[rows] = as_moments(texts.filter(rows), date_format)
    return moments


def as_moments(column: pa.Array, date_format: str) -> np.ndarray:
    """Returns microseconds in UTC, or NaT for a cell that is not in this format. A time may follow the date."""
    import pandas as pd

    coded = as_texts(column).dictionary_encode()
    texts = coded.dictionary.to_numpy(zero_copy_only=False)
    exact = np.full(len(texts), "NaT", "datetime64[us]")
    # pandas would read the words `now` and `today` as dates.
    unread = mask_of(pc.match_substring_regex(coded.dictionary, r"\d")).copy()
    for time in _TIMES[: 1 if date_format == "ISO8601" or "%M" in date_format or "%H" in date_format else None]:
        if unread.any():
            try:
                moments = pd.to_datetime(texts[unread], format=date_format + time, errors="coerce", utc=True)
            except Exception as error:  # pandas lets the errors of its regular expressions through.
                raise InputError(f"{shown(date_format)} is not a date format ({first_line(error)}).") from error
            exact[unread] = moments.tz_localize(None).to_numpy().astype("datetime64[us]")
            unread &= np.isnat(exact)
    return exact[coded.indices.to_numpy()]


def _amount_parts(column: pa.Array) -> dict[str, pa.Array]:
    parts = pc.extract_regex(as_texts(column), _AMOUNT)
    return {key.name: part.fill_null("") for key, part in zip(parts.type, parts.flatten(), strict=True)}


def as_amounts(column: pa.Array, decimal: str) -> np.ndarray:
    """Returns amounts without their unit, or NaN for a cell that is none with this decimal mark. ($5) is -5."""
    parts = _amount_parts(column)
    thousands = rf"[{',' if decimal == '.' else '.'}'\x{{2019}}{_SPACES}]"
    grouped = rf"^(\d*|[1-9]\d{{0,2}}({thousands}\d\d)*({thousands}\d{{3}})+)([{decimal}]\d+)?$"
    digits = pc.if_else(pc.match_substring_regex(parts["digits"], grouped), parts["digits"], None)
    values, _ = as_numbers(pc.replace_substring_regex(digits, thousands, ""), decimal)
    opened, closed, inner = (mask_of(pc.not_equal(parts[name], "")) for name in ("open", "close", "inner"))
    negative = opened | inner | ~is_any_of(parts["sign"], ("", "+"))
    return np.where(opened != closed, np.nan, np.where(negative, -values, values))


def are_amounts(column: pa.Array) -> np.ndarray:
    return np.isfinite(as_amounts(column, ".")) | np.isfinite(as_amounts(column, ","))


def as_items(column: pa.Array, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """Returns the row and the text of every item of every list. Brackets and quotes around items are dropped."""
    if not pa.types.is_large_list(column.type):
        texts = _cells(column)
        quoted = pc.replace_substring_regex(texts, r"""^\[['"]|['"](,\s*|\s+)['"]|['"]\]$""", _BETWEEN_ITEMS)
        bare = pc.replace_substring_regex(texts, r"(?s)^\[([^\[\]]*)\]$", r"\1")
        bare = pc.replace_substring(bare, separator, _BETWEEN_ITEMS) if separator else bare
        is_quoted = pc.match_substring_regex(texts, r"""(?s)^\[['"].*['"]\]$""")
        column = pc.split_pattern(pc.if_else(is_quoted, quoted, bare), _BETWEEN_ITEMS)
    rows, items = _flattened(column)
    items = pc.utf8_trim_whitespace(as_texts(items))
    kept = mask_of(pc.not_equal(items, ""))
    return rows[kept], items.filter(kept)


def _flattened(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    return np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy()), lists.flatten()


def as_vectors(table: Table, position: int, column: pa.Array, lines: np.ndarray, width: int = 0) -> np.ndarray:
    """Returns [width, rows] numbers, with NaN for gaps. A width of 0 stands for that of the first vector."""
    if not pa.types.is_large_list(column.type):
        texts = pc.utf8_trim(_cells(column), "[] \n")
        column = pc.split_pattern_regex(pc.if_else(pc.equal(texts, ""), None, texts), r"\s*,\s*|\s+")
    rows, items = _flattened(column)
    values, is_word = as_numbers(items.cast(pa.int8()) if pa.types.is_boolean(items.type) else items, ".")
    lengths = np.bincount(rows, minlength=len(column))
    width = width or (int(lengths[rows[0]]) if len(rows) else 0)
    is_wrong = (lengths != width) & (lengths != 0)
    is_wrong[rows[is_word]] = True
    if is_wrong.any():
        raise InputError(
            f"{table.place(lines[np.argmax(is_wrong)], position)} is not a vector of {width} numbers; "
            "correct it, or name the column in --list-columns or --ignore-columns."
        )
    vectors = np.full((len(column), width), np.nan)
    vectors[lengths > 0] = values.reshape(np.count_nonzero(lengths), width)
    return vectors.T


PARSERS = {"date": as_days, "amount": as_amounts, "time": as_times}


@dataclass
class Notations:
    """These are the date formats or decimal marks that fit every cell of a column so far."""

    table: Table
    position: int
    kind: str
    fitting: list[str]
    unit: str | None = None
    """The currency or per cent sign of amounts."""
    stated: str | None = None
    """The user's date format. Once it has fitted one cell of the column, it must fit all."""
    _has_fitted: bool = False
    _doubts: dict[tuple[str, str], tuple[int, str]] = field(default_factory=dict)
    """For two notations, the line and text of a cell that they read differently."""

    def add(self, column: pa.Array, lines: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the values of the cells that are not empty, under each notation that still fits."""
        texts = _cells(column)
        texts, lines = texts.drop_null(), lines[mask_of(texts.is_valid())]
        if len(texts) == 0:
            return {}
        # A few cells rule out most notations, which is far cheaper than failing on a whole chunk.
        for size in (min(8, len(texts)), len(texts)):
            read = {notation: PARSERS[self.kind](texts[:size], notation) for notation in self.fitting}
            if self.stated in read and (self._has_fitted or not np.isnan(read[self.stated]).all()):
                read, self._has_fitted = {self.stated: read[self.stated]}, True
            self.fitting = [notation for notation, values in read.items() if not np.isnan(values).any()]
            if not self.fitting:
                row = max(int(np.argmax(np.isnan(values))) for values in read.values())
                what, flag = ("an amount", "--decimal") if self.kind == "amount" else ("a date", "--date-format")
                raise self._refusal(lines[row], texts[row].as_py(), f"is not {what} like the others", f"check {flag}")
        for one in self.fitting:
            for other in self.fitting:
                if len(rows := np.flatnonzero(read[one] != read[other])):
                    self._doubts.setdefault((one, other), (lines[rows[0]], texts[rows[0]].as_py()))
        if self.kind == "amount":
            self._check_units(texts, lines, read[self.fitting[0]])
        return {notation: read[notation] for notation in self.fitting}

    def chosen(self, preferred: str | None) -> str:
        """Returns the preferred notation if it fits, or else the only reading that the cells have."""
        if preferred is not None and preferred in self.fitting:
            return preferred
        for pair, (line, text) in self._doubts.items():
            if set(pair) <= set(self.fitting):
                flag = "--decimal" if self.kind == "amount" else "--date-format"
                raise InputError(
                    f"{self.table.place(line, self.position)}: {shown(text)} can be read in two ways; "
                    f"pass {flag} {shown(pair[0])} or {flag} {shown(pair[1])}."
                )
        return self.fitting[0]

    def _check_units(self, texts: pa.Array, lines: np.ndarray, values: np.ndarray) -> None:
        """Raises for a second unit. A bare number may stand among prices, but among per cents 0.5 could mean 50%."""
        parts = _amount_parts(texts)
        units = pc.if_else(pc.equal(parts["before"], ""), parts["after"], parts["before"])
        is_bare = mask_of(pc.equal(units, ""))
        if self.unit is None and not is_bare.all():
            self.unit = units[int(np.argmin(is_bare))].as_py()
        is_wrong = np.where(is_bare, (values != 0) & (self.unit == "%"), mask_of(pc.not_equal(units, self.unit or "")))
        if is_wrong.any():
            row = int(np.argmax(is_wrong))
            problem = f"is not in {shown(self.unit)}, the column's unit" if self.unit else "has a unit, unlike the rest"
            raise self._refusal(lines[row], texts[row].as_py(), problem, "convert it")

    def _refusal(self, line: int, text: str, problem: str, cure: str) -> InputError:
        other = "name the column in --categorical-columns or --ignore-columns"
        cures = f"or {cure}" if self.kind == "time" else f"{cure}, or {other}"
        return InputError(f"{self.table.place(line, self.position)}: {shown(text)} {problem}; correct it, {cures}.")
