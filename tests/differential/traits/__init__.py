"""Importing the files registers their traits."""

from tests.differential.traits import batches, crossing, hooks, optimizers, parameters, state  # noqa: F401
