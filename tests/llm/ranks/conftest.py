"""These tests run on every rank of a launch."""

import pytest

from tests.on_ranks.plugin import RankCounts


def pytest_rank_counts():
    return RankCounts(launched=(4, 8), default=(4,))


@pytest.fixture(autouse=True)
def scratch():
    """The ranks share one folder, and need no cache of their own."""
