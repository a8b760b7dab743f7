"""docs/findings.md: the causes that the checks keep in tables, in the words that a run prints."""

from hpcddp.checks.health import mistakes
from hpcddp.checks.reduction import diagnosis as reduction
from hpcddp.checks.replay import diagnosis as replay
from hpcddp.checks.replicas import causes
from tests.pages.markdown import page, prose, table

CHECKS = {"replicas": causes, "health": mistakes, "replay": replay, "reduction": reduction}


def text():
    parts = []
    for check, module in CHECKS.items():
        rows = [(f"`{code}`", *map(prose, texts)) for code, texts in module.CAUSES.items()]
        parts += [f"## {check}", table(["`code`", "Cause", "Try"], rows)]
    source = "the checks' own messages. [Further codes](checks.md#further-codes) have messages that depend on the case"
    return page("Findings", source, *parts)
