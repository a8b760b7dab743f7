"""Fills in the options that a command leaves open, from the workload's `hpcddp_defaults` or from the run's past.

A run records its options after they are filled in. So a run that is resumed or repeated keeps its values, whatever
the defaults have since become.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from hpcddp.config.options import DEFAULT_STEPS, Options
from hpcddp.config.values import overlay
from hpcddp.workloads.methods import method

_OPTIMIZER = ("optimizer", "lr", "weight_decay")
_OPEN = ("steps", "epochs", *_OPTIMIZER, "schedule", "clip_norm", "precision")  # what a workload may supply
_ADAMW_DECAY = 0.01  # torch's default


def with_defaults(
    options: Options, workload: Any, has_bf16: bool, earlier: Mapping[str, Any] | None = None, backend: str = "cpu"
) -> Options:
    """The options that the run trains with. `earlier` are the recorded options of the run that it continues.

    `has_bf16` says whether the ranks have an accelerator that computes in bfloat16.
    """
    defaults = _defaults_of(workload, has_bf16, options.steps)
    if defaults and earlier is not None:
        defaults = {name: value for name, value in trained_with(earlier, workload).items() if name in _OPEN}
    values = _filled(asdict(options), defaults)
    if options.compile is None:  # it changes only the speed, so it follows the device and not the run's past
        values["compile"] = backend in getattr(workload, "hpcddp_compiles_on", ()) and not method(
            workload, "train_step"
        )
    return Options(**values)


def trained_with(recorded: Mapping[str, Any], workload: Any) -> dict[str, Any]:
    """A run's recorded options, as `with_defaults` gives them. One that its release lacked was at its default."""
    values = asdict(Options()) | spelled_out(recorded, type(workload))
    return _filled(values, _defaults_of(workload, False, values["steps"]))


def spelled_out(recorded: Mapping[str, Any], cls: type) -> dict[str, Any]:
    """A run's recorded options, in a form in which no default of the workload can change what they meant.

    A record has no value for clipping that was off. Release 0.1.0 also gave none for its default length and decay.
    """
    if not hasattr(cls, "hpcddp_defaults"):
        return dict(recorded)
    given = {name: value for name, value in recorded.items() if value is not None}
    meant: dict[str, Any] = {"clip_norm": 0.0} | ({} if "epochs" in given else {"steps": DEFAULT_STEPS})
    if given.get("optimizer", "adamw") == "adamw" and "momentum" not in given and not method(cls, "optimizer"):
        meant["weight_decay"] = _ADAMW_DECAY
    return {**recorded, **meant, **given}


def _defaults_of(workload: Any, has_bf16: bool, steps: int | None) -> dict[str, Any]:
    """The workload's defaults, without those that this machine or its own methods rule out."""
    if not hasattr(workload, "hpcddp_defaults"):
        return {}
    unfit = [*_OPTIMIZER] if method(workload, "optimizer") else []
    unfit += ["schedule"] if method(workload, "scheduler") else []
    unfit += [] if has_bf16 else ["precision"]
    return {name: value for name, value in workload.hpcddp_defaults(steps).items() if name not in unfit}


def _filled(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    given = {name: values[name] for name in _OPEN if values[name] not in (None, "auto")}
    if values["momentum"] is not None and "optimizer" in defaults:  # which only sgd takes
        given.setdefault("optimizer", "sgd")
    filled = values | overlay({"schedule": "constant", "precision": "fp32"}, defaults, given)
    return filled | {"clip_norm": filled["clip_norm"] or None}
