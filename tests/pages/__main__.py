"""Rewrites every generated page. tests/unit/test_docs.py fails while one is out of date."""

from tests.faults import table
from tests.launching import ROOT
from tests.pages import api, findings, options, platforms

GENERATED = {
    "docs/api.md": api.text,
    "docs/faults.md": lambda: table.regenerated(table.PAGE.read_text()),
    "docs/findings.md": findings.text,
    "docs/options.md": options.text,
    "docs/platforms.md": platforms.text,
}

if __name__ == "__main__":
    for name, text in GENERATED.items():
        (ROOT / name).write_text(text())
