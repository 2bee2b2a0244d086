"""Builds HTML and SVG. Every string is escaped, unless it is ``Markup``."""

from html import escape

from initaudit.report.wording import printable_lines


class Markup(str):
    """Text that is already HTML."""


def join(*children: str) -> Markup:
    parts = (c if isinstance(c, Markup) else escape(printable_lines(c)) for c in children)
    return Markup("".join(parts))


def _attribute(key: str, value: str | float) -> str:
    text = f"{value:.1f}" if isinstance(value, float) else str(value)
    return f' {key.rstrip("_").replace("_", "-")}="{join(text)}"'


def tag(name: str, /, *children: str, **attributes: str | float) -> Markup:
    """``class_`` and ``aria_label`` stand for ``class`` and ``aria-label``."""
    listed = "".join(_attribute(key, value) for key, value in attributes.items())
    return Markup(f"<{name}{listed}>{join(*children)}</{name}>")
