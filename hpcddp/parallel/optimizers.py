"""Building the user's optimizer again, over one rank's share of the parameters."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from hpcddp.errors import UsageError


def rebuilder(whole: Optimizer) -> Callable[..., Optimizer]:
    """A function that builds an optimizer like this one over other parameter groups, which bring their settings."""
    kind = type(whole)
    accepted = inspect.signature(kind).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
    settings = {name: value for name, value in whole.defaults.items() if takes_any or name in accepted}
    attributes = {} if kind.__module__.startswith("torch.optim.") else _lost_attributes(whole, settings)

    def rebuild(params: Any, **_: Any) -> Optimizer:
        optimizer = kind(params, **settings)
        vars(optimizer).update(attributes)
        return optimizer

    return rebuild


def _lost_attributes(whole: Optimizer, settings: dict[str, Any]) -> dict[str, Any]:
    """Settings kept outside `defaults`. A twin over the same parameters tells them from what follows from those."""
    try:
        twin = vars(type(whole)([dict(group) for group in whole.param_groups], **settings))
    except (TypeError, AttributeError) as error:
        raise UsageError(
            f"{type(whole).__name__} cannot be built again from parameter groups and its `defaults` ({error}), as "
            "sharding its state needs. Put each of its constructor's arguments into `defaults`, or use --strategy ddp."
        ).on_every_rank() from error
    return {
        name: value
        for name, value in vars(whole).items()
        if _is_plain(value) and not (name in twin and _is_plain(twin[name]) and twin[name] == value)
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def copy_step_hooks(source: Optimizer, target: Optimizer) -> None:
    for before in source._optimizer_step_pre_hooks.values():
        target.register_step_pre_hook(before)
    for after in source._optimizer_step_post_hooks.values():
        target.register_step_post_hook(after)
