"""The commands, output and code that the docs show."""

import re

from tests.launching import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def transcripts(page):
    """Each command of a page, with the lines of output that are shown below it."""
    found = []
    for block in blocks(page, "(?:sh|bash|console)"):
        for line in block.replace("\\\n", " ").splitlines():
            if line.startswith("$ ") or not block.startswith("$ "):
                found.append((" ".join(line.removeprefix("$ ").split()), []))
            elif line.strip() not in ("", "..."):
                found[-1][1].append(line)
    return found


def commands(page):
    return [command for command, _ in transcripts(page)]


def documented(page, words):
    return next(line for line in commands(page) if words in line)


def assert_shown(page, command, output):
    """The output that the page shows for a command is in the real one, apart from figures and host names."""

    def outline(text):
        return " ".join(re.sub(r" on node1|\d[\d.,:e-]*", " ", text).split())

    for line in dict(transcripts(page))[command]:
        assert outline(line) in outline(output), f"{page} shows a line that is not printed: {line}"
