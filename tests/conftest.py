import os

import pytest

pytest_plugins = ["tests.on_ranks.plugin"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"in CI a skipped test is a failure: {report.longrepr}"
    return report
