"""Builds HTML in which every plain string is escaped."""

import html
from collections.abc import Iterable


class Markup(str):
    """Markup is a string of HTML that is already safe, and is not escaped again."""


def tag(name: str, *children: str | Iterable[str], **attributes: str) -> Markup:
    """Returns an HTML element with its plain strings escaped. The keyword `kind` sets the `class` attribute."""
    written = "".join(
        f' {"class" if key == "kind" else key}="{html.escape(value)}"' for key, value in attributes.items()
    )
    parts = [part for child in children for part in ([child] if isinstance(child, str) else child)]
    content = "".join(part if isinstance(part, Markup) else html.escape(part) for part in parts)
    return Markup(f"<{name}{written}>{content}</{name}>")


def table(heads: list[str], rows: Iterable[list[str]], text_columns: int) -> Markup:
    """Returns a table whose first `text_columns` columns hold text, and whose others hold numbers."""

    def line(cell: str, values: list[str]) -> Markup:
        return tag("tr", (tag(cell, v, kind="text" if at < text_columns else "number") for at, v in enumerate(values)))

    body = tag("tbody", (line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", heads)), body), kind="scrolls")
