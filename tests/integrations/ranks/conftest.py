"""These tests run on every rank of one launch."""

from tests.on_ranks.plugin import RankCounts


def pytest_rank_counts():
    return RankCounts(launched=(2,), default=(2,))
