"""The commands and code that the docs show."""

import re

from tests.launching import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def commands(page):
    text = "".join(blocks(page, "(?:sh|bash|console)")).replace("\\\n", " ")
    return [" ".join(line.removeprefix("$ ").split()) for line in text.splitlines()]


def documented(page, words):
    return next(line for line in commands(page) if words in line)
