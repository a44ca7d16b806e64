"""An apostrophe keeps a spreadsheet from running text as a formula. A signed number is none."""

import re

FORMULA_START = r"^(\s*[=+\-@]|[\t\r\n])"
PLAIN_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"


def inert(text: str) -> str:
    return f"'{text}" if re.match(FORMULA_START, text) and not re.fullmatch(PLAIN_NUMBER, text) else text
