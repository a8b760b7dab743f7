"""Following a method of torch's that has no hook."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def wrapping(owner: type, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, a call of the method is `around(original, self, ...)`."""
    original, active = getattr(owner, name), [around]

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return active[0](original, *args, **kwargs) if active else original(*args, **kwargs)

    setattr(owner, name, method)
    try:
        yield
    finally:
        active.clear()  # someone may have wrapped it in turn
        if getattr(owner, name) is method:
            setattr(owner, name, original)
