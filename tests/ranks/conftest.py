"""These tests run on every rank of a launch. tests/on_ranks has the launches and the fixtures."""

from tests.on_ranks.plugin import RankCounts


def pytest_rank_counts():
    return RankCounts(launched=(1, 2, 3, 4), default=(3,))
