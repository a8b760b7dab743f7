"""The methods that hpcddp calls on a workload, and those that only look like them."""

import dataclasses
import difflib
import dis
import inspect
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

from hpcddp.config.flags import field_types
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log

# A workload from before these had a meaning may have helpers of the same names.
_LATER_METHODS = {
    "scheduler": ("optimizer", "steps"),
    "train_step": ("engine", "batch"),
    "score": ("outputs", "targets"),
    "on_step": ("engine",),
    "on_log": ("record",),
    "state_dict": (),
    "load_state_dict": ("state",),
}
OPTIONAL_METHODS = (
    *("prepare", "collate", "optimizer", "layers", "eval_dataset", "metrics", "tensor_plan", "stream"),
    *_LATER_METHODS,
)
_OTHER_NAMES = {  # as other trainers have them
    "optimizer": ("configure_optimizers", "create_optimizer", "build_optimizer", "make_optimizer", "get_optimizer"),
    "eval_dataset": ("val_dataset", "valid_dataset", "validation_dataset", "test_dataset", "val_dataloader"),
    "metrics": ("compute_metrics",),
    "prepare": ("prepare_data", "setup"),
    "collate": ("collate_fn", "data_collator"),
    "tensor_plan": ("tp_plan",),
    "scheduler": ("schedule", "lr_schedule", "lr_scheduler", "create_scheduler", "make_scheduler", "get_scheduler"),
    "train_step": ("training_step", "train_batch", "step"),
    "on_step": ("after_step", "on_step_end", "on_batch_end", "on_train_batch_end"),
    "on_log": ("log", "log_metrics"),
    "state_dict": ("get_state", "on_save_checkpoint"),
    "load_state_dict": ("load_state", "set_state", "on_load_checkpoint"),
}


def check_workload(cls: type) -> None:
    """Refuse a class that is no dataclass with the three methods."""
    if not dataclasses.is_dataclass(cls):
        raise UsageError(f"{cls.__name__} is not a dataclass; put @dataclass above it, and its fields become options.")
    has = {name: callable(getattr(cls, name, None)) for name in ("model", "loss", "train_step")}
    needed = {"model": has["model"], "dataset": has_data(cls), "loss": has["loss"] or has["train_step"]}
    if missing := [name for name, found in needed.items() if not found]:
        close = [f"; is {name}() misspelt?" for name in difflib.get_close_matches(missing[0], dir(cls), 1, 0.75)]
        raise UsageError(
            f"{cls.__name__} has no method {' or '.join(missing)}; a workload needs model(), dataset() and "
            f"loss(output, target){close[0] if close and not hasattr(cls, missing[0]) else '.'}"
        )
    for name, arguments in _LATER_METHODS.items():
        if _offers(cls, name) and not _takes(cls, name, len(arguments)):
            raise UsageError(
                f"hpcddp calls {cls.__name__}.{name} as {name}({', '.join(('self', *arguments))}), which it does not "
                "take; give it those arguments, or another name."
            )
    if _offers(cls, "state_dict") != _offers(cls, "load_state_dict"):
        raise UsageError(
            f"{cls.__name__} has only one of state_dict() and load_state_dict(state), and a resume needs both; add the "
            "other."
        )


def has_data(cls: type) -> bool:
    """Whether it has either way of giving samples."""
    return any(callable(getattr(cls, name, None)) for name in ("dataset", "stream"))


def method(workload: Any, name: str) -> Callable[..., Any] | None:
    """An optional method. A field of the same name, such as a number of `layers`, is not one, nor is a helper."""
    found = getattr(workload, name, None)
    return found if callable(found) and not _is_helper(type(workload), name) else None


def _offers(cls: type, name: str) -> bool:
    return inspect.isroutine(getattr(cls, name, None)) and not _is_helper(cls, name)


def _takes(cls: type, name: str, count: int) -> bool:
    if not inspect.isroutine(getattr(cls, name, None)):
        return False
    has_self = inspect.isfunction(inspect.getattr_static(cls, name))
    try:
        inspect.signature(getattr(cls, name)).bind(*range(count + has_self))
    except TypeError:
        return False
    return True


def _is_helper(cls: type, name: str) -> bool:
    """Whether the class calls this method itself, for a job that hpcddp's call would then do twice or differently."""
    if name not in _LATER_METHODS:
        return False
    if name.endswith("state_dict") and _takes(cls, name, len(_LATER_METHODS[name])):
        return False  # saving and loading it once more does no harm
    others = [member for base in cls.__mro__ for key, member in vars(base).items() if key != name]
    return any(name in _read_from_self(member) for member in others)


def _read_from_self(member: object) -> Iterator[str]:
    code = member if isinstance(member, CodeType) else getattr(member, "__code__", None)
    if isinstance(code, CodeType):
        for first, second in pairwise(dis.get_instructions(code)):
            # One instruction may load two names.
            loaded = first.argval[-1:] if isinstance(first.argval, tuple) else (first.argval,)
            if loaded == ("self",) and second.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                yield second.argval
        for constant in code.co_consts:
            yield from _read_from_self(constant)


def warn_of_misnamed_methods(cls: type) -> None:
    """Warn of each method that nothing calls, and whose name is nearly that of one which hpcddp would."""
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    used = {name for member in members.values() for name in _names_used(member)}
    known = {"model", "dataset", "loss", *OPTIONAL_METHODS, *used, *field_types(cls)}
    lacking = [name for name in OPTIONAL_METHODS if not callable(getattr(cls, name, None))]
    for name in members:
        if _is_helper(cls, name) and _takes(cls, name, len(_LATER_METHODS[name])):
            log.warning(
                f"{cls.__name__} calls its {name}() itself, so hpcddp does not; if it should, rename the helper."
            )
        if name in known or name.startswith("_") or not inspect.isroutine(getattr(cls, name, None)):
            continue
        meant = [right for right, others in _OTHER_NAMES.items() if name in others]
        meant = meant or difflib.get_close_matches(name, OPTIONAL_METHODS, 1, cutoff=0.8)
        if meant and meant[0] in lacking:
            log.warning(f"hpcddp never calls {cls.__name__}.{name}(); did you mean {meant[0]}()?")


def _names_used(member: object) -> Iterator[str]:
    """The attributes that a method reads, in its lambdas too."""
    code = member if isinstance(member, CodeType) else getattr(member, "__code__", None)
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_used(constant)
