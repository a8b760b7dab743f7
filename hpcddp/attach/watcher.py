"""`watch` and `check_parity`, for those who write their own loop."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hpcddp.attach.capture import GradientCapture
from hpcddp.attach.discovery import ScriptTensors
from hpcddp.attach.hooks import ScriptHooks
from hpcddp.attach.loop import Settings, make_checker, settle
from hpcddp.checks.engine_checks import EngineChecks
from hpcddp.checks.stalls import watching
from hpcddp.config.options import DEFAULT_SNAPSHOT_LIMIT, DEFAULT_STALL_TIMEOUT, parse_interval, parse_size
from hpcddp.engine.engine import Engine
from hpcddp.errors import UNKNOWN_STEP, UsageError
from hpcddp.launch.logs import log
from hpcddp.parallel.base import Strategy
from hpcddp.record import Record
from hpcddp.world import World


def _strategy_of(world: object, model: object, optimizer: Optimizer | None) -> Strategy | None:
    if not isinstance(world, World):
        raise UsageError(f"the first argument is a {type(world).__name__}; give the world from hpcddp.init() first.")
    engine = (
        model if isinstance(model, Engine) else vars(optimizer).get("_hpcddp_engine") if optimizer is not None else None
    )
    if engine is None and not isinstance(model, nn.Module):
        raise UsageError(f"the model is a {type(model).__name__}; give a torch.nn.Module or an hpcddp Engine.")
    return None if engine is None else engine._strategy


class Watch:
    """What `watch` returns. It ends with `close()`, with its own `with` block, or with that of `hpcddp.init()`."""

    def __init__(self, world: World, record: Record, stack: ExitStack) -> None:
        self._world, self._record, self._stack = world, record, stack
        world.watches.append(self)

    @property
    def result(self) -> dict[str, Any]:
        """What result.json holds, so far."""
        return self._record.live_result()

    def close(self) -> None:
        """Stop checking, and write the snapshot, the model and the result. Every rank must call it."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self not in self._world.watches:
            return
        self._world.watches.remove(self)
        try:
            self._stack.__exit__(kind, error, trace)
        finally:
            if self.result["findings"]:
                self._record.finish(self.result["exit_status"])
        if error is None and not self.result["findings"]:
            if self.result["last_verified_step"] is None:
                log.warning("no step was checked: the watched optimizer never stepped.")
            self._record.finish(0)


def watch(
    world: World,
    model: nn.Module | Engine,
    optimizer: Optimizer | None = None,
    *,
    every: int | str = 1,
    out: str | os.PathLike[str] | None = None,
    audit: bool = False,
    ignore_tensors: Sequence[str] = (),
    stall_timeout: float | None = None,
) -> Watch:
    """Check parity on the optimizer's steps, raising `ParityError` on every rank. Every rank must call it.

    Args:
        model: a plain, DDP or FSDP model with its `optimizer`, or an `Engine`.
        every: steps between checks, or "auto" to keep their cost under 2%.
        out: a run's folder for the result and snapshots. Without it nothing is written.
        audit: also check that the reduced gradient is the mean of the ranks' own.
        ignore_tensors: patterns of names that rightly differ by rank.
        stall_timeout: seconds without progress that end the job. Without it, a stall only gets a warning.
    """
    strategy, interval, limit = (
        _strategy_of(world, model, optimizer),
        parse_interval(every),
        parse_size(DEFAULT_SNAPSHOT_LIMIT),
    )
    if strategy is None and not isinstance(optimizer, Optimizer):
        raise UsageError("watch checks on optimizer.step(); give the model's torch.optim optimizer too.")
    ignore = [ignore_tensors] if isinstance(ignore_tensors, str) else ignore_tensors
    record = Record(world.job, world.backend.name, "unknown" if strategy is None else strategy.plan.split.strategy)
    if out is not None:
        record.claim(os.fspath(out), fix="give another `out`")
        record.start("watch", {"parity_every": every, "audit": audit}, {})
    stack = ExitStack()
    stack.enter_context(
        watching(record, DEFAULT_STALL_TIMEOUT if stall_timeout is None else stall_timeout, stall_timeout is not None)
    )
    if strategy is not None:
        strategy.ignored += ignore
        _watch_engine(stack, EngineChecks(record, strategy, interval, limit, audit, ignore), strategy)
    else:
        assert isinstance(model, nn.Module) and optimizer is not None
        script_hooks = ScriptHooks(
            record, Settings(interval, limit, ignore, GradientCapture(world.job) if audit else None)
        )
        script_hooks.attach_to(model, optimizer)
        stack.push(lambda kind, *_: script_hooks.finish(snapshot=True) if kind is None else script_hooks.abandon())
    return Watch(world, record, stack)


def _watch_engine(stack: ExitStack, checks: EngineChecks, strategy: Strategy) -> None:
    def after_step() -> None:
        checks.after_step()

    def leave(kind: type[BaseException] | None, *_: object) -> None:
        strategy.on_begin.remove(checks.before_step)
        strategy.on_step.remove(after_step)
        checks.close()
        checker, result = checks.checker, checks.checker.record.result
        if kind is None and result.steps and not result.findings:
            if result.last_verified_step != strategy.steps:
                checker.check(strategy.steps, gradients=False)
            if checker.record.path is not None:
                checker.snapshot(strategy.steps)
                checker.write_model(strategy.steps)

    checks.follow()
    strategy.on_begin.append(checks.before_step)
    strategy.on_step.append(after_step)
    stack.push(leave)


def check_parity(
    world: World, model: nn.Module | Engine, optimizer: Optimizer | None = None, *, ignore_tensors: Sequence[str] = ()
) -> dict[str, Any]:
    """Check once, between steps, that replicas agree and are finite. Every rank must call it.

    Raises `ParityError` on every rank, or returns the `checks` of result.json, which say how much was compared.
    """
    strategy, limit = _strategy_of(world, model, optimizer), parse_size(DEFAULT_SNAPSHOT_LIMIT)
    ignore = [ignore_tensors] if isinstance(ignore_tensors, str) else ignore_tensors
    record = Record(world.job, world.backend.name, "unknown")
    if strategy is not None:
        checks = EngineChecks(record, strategy, 1, limit, ignore=ignore)
        checks.enable()
        checker, step = checks.checker, strategy.steps
    else:
        assert isinstance(model, nn.Module)
        checker = make_checker(record, ScriptTensors(world.job, [model], optimizer), Settings(1, limit, ignore, None))
        counts = [state["step"] for state in (optimizer.state.values() if optimizer else ()) if "step" in state]
        step = world.job.channel.broadcast(int(counts[0]) if counts else UNKNOWN_STEP)
        settle(checker)
    checker.check(step, gradients=strategy is None or not strategy.mid_step)
    return record.result.to_dict()["checks"]
