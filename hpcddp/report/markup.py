"""HTML and SVG elements. Every string is escaped unless it is `Markup`, so users' text stays text."""

from collections.abc import Iterable
from html import escape


class Markup(str):
    """Text that is already HTML."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An element. `class_` stands for `class` and `text_anchor` for `text-anchor`; None is left out."""
    settings = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(f"{value:.1f}" if isinstance(value, float) else str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{settings}>{join(children)}</{name}>")


def join(children: Iterable[object]) -> Markup:
    """Markup as it is, and anything else escaped."""
    return Markup("".join(c if isinstance(c, Markup) else escape(str(c)) for c in children if c is not None))


def pairs(rows: Iterable[tuple[object, object]], class_: str | None = None) -> Markup:
    """A list of labelled values, without those that are empty."""
    items = (tag("div", tag("dt", label), tag("dd", value)) for label, value in rows if value not in (None, ""))
    return tag("dl", *items, class_=class_)


def table(heads: Iterable[object], rows: Iterable[Iterable[object]], class_: str | None = None) -> Markup:
    """A table that scrolls sideways where it is too wide."""
    head = tag("tr", *(tag("th", cell) for cell in heads))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body, class_=class_), class_="wide")


def legend(*entries: tuple[str, str]) -> Markup:
    """A swatch for each (CSS class, meaning)."""
    return tag("p", *(tag("span", tag("i", class_=style), meaning) for style, meaning in entries), class_="legend")
