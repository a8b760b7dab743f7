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
