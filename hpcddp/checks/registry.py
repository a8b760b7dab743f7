"""The checks that `train`, `watch` and `run` add to those of replicas and finite, in the order in which they run."""

import pkgutil

from hpcddp.checks.base import Check
from hpcddp.config.settings import CheckConfig

CHECKS = [
    "hpcddp.checks.reduction.check:ReductionCheck",
    "hpcddp.checks.health.check:HealthCheck",
]


def checks_for(config: CheckConfig) -> list[type[Check]]:
    """Those that the options turn on."""
    classes: list[type[Check]] = [pkgutil.resolve_name(path) for path in CHECKS]
    return [check for check in classes if config.enabled and check.is_on(config)]
