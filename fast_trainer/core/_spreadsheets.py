"""Escapes text that a spreadsheet would run as a formula."""

import re

FORMULA_START = r"^(\s*[=+\-@]|[\t\r\n])"
PLAIN_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"


def inert(text: str) -> str:
    """Puts an apostrophe before text that starts like a formula. Numbers such as -5 are not escaped."""
    return f"'{text}" if re.match(FORMULA_START, text) and not re.fullmatch(PLAIN_NUMBER, text) else text
