"""HTML in which whatever is not made here is text."""

from html import escape


class Markup(str):
    """A string that is HTML already."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """In an attribute's name, `_` stands for `-`, and is dropped at the end."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    inner = "".join(each if isinstance(each, Markup) else escape(str(each)) for each in children)
    return Markup(f"<{name}{listed}>{inner}</{name}>")


def table(header: list[str], rows: list[list[object]], kind: str = "") -> Markup:
    head = tag("tr", *(tag("th", cell) for cell in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body, class_=kind), class_="wide")
