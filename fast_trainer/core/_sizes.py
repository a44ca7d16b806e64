"""Numbers of bytes as people write them."""

import re
from decimal import Decimal

_UNITS = {"": 1} | {
    prefix + infix: base**power for power, prefix in enumerate("kmgt", 1) for infix, base in (("", 1000), ("i", 1024))
}


def parse_size(written: str) -> int | None:
    """Returns the bytes in text such as 2GiB, 1.5 GB or 4096, or None if the text is not a size."""
    match = re.fullmatch(r"\s*([0-9]{1,20}(?:\.[0-9]+)?)\s*((?:[kmgt]i?)?)b?\s*", written.lower())
    return None if match is None else int(Decimal(match[1]) * _UNITS[match[2]])


def _in_units(count: float, base: int, names: tuple[str, ...]) -> str:
    for power, name in reversed(list(enumerate(names, 1))):
        if count >= base**power:
            return f"{count / base**power:,.1f} {name}"
    return f"{count:.0f} B"


def decimal_size(count: float) -> str:
    """Formats bytes in powers of 1000, as we do for files and traffic."""
    return _in_units(count, 1000, ("kB", "MB", "GB", "TB"))


def binary_size(count: float) -> str:
    """Formats bytes in powers of 1024, as we do for memory."""
    return _in_units(count, 1024, ("KiB", "MiB", "GiB", "TiB"))
