from collections import Counter

from tests.on_ranks.plugin import RankCounts


def pytest_rank_counts():
    return RankCounts(launched=(1, 2, 3, 4), default=())


def pytest_terminal_summary(terminalreporter):
    """The share of cases refused under each strategy, and for which traits."""
    reports = [*terminalreporter.stats.get("passed", []), *terminalreporter.stats.get("failed", [])]
    judged = [dict(report.user_properties) for report in reports if "refusals" in dict(report.user_properties)]
    if judged:
        terminalreporter.section("generated cases")
    for strategy in sorted({name for case in judged for name in case["strategies"]}):
        cases = [case for case in judged if strategy in case["strategies"]]
        first_refusals = [case["refusals"][0] for case in cases if case["refusals"]]
        traits = Counter(trait for refuser, trait in first_refusals if refuser == strategy)
        listed = ", ".join(f"{name} {count}" for name, count in traits.most_common())
        share = f"{traits.total()} of {len(cases)} refused ({traits.total() / len(cases):.1%})"
        terminalreporter.line(f"{strategy}: {share} {listed}")
