"""The pieces of Markdown that the generated pages share."""

import re


def page(title, source, *parts):
    return "\n\n".join([f"# {title}", f"`make docs` generates this page from {source}.", *parts]) + "\n"


def table(header, rows):
    lines = ["| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def prose(text):
    """Text for a terminal as one line of Markdown, in which flags are code and no star begins an emphasis."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"(?<![\w-])--[a-z][\w-]*", r"`\g<0>`", part).replace("*", r"\*") for part in parts[::2]]
    return "`".join(parts)
