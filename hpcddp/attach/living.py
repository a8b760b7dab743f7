"""Finding a script's objects, which it hands to nobody."""

import gc
import sys
from typing import Any


def living(module: str, name: str) -> list[Any]:
    """Every instance of a class, without importing its module."""
    kind = getattr(sys.modules.get(module), name, None)
    if kind is None:
        return []
    # isinstance would wake lazy proxies, and is slow for an abstract class.
    return [found for found in gc.get_objects() if kind in type(found).__mro__]


def in_use(module: str, name: str) -> list[Any]:
    """`living` without those that were dropped, and linger in a cycle on some ranks."""
    if not living(module, name):
        return []
    gc.collect()
    return living(module, name)
