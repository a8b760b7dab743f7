"""`watch` and `check_parity`, for those who write their own loop."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from types import TracebackType
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from hpcddp.attach.capture import ScriptCapture
from hpcddp.attach.discovery import stepping_optimizer
from hpcddp.attach.hooks import ScriptHooks
from hpcddp.attach.loaders import LoaderOrder
from hpcddp.attach.subject import ScriptSubject
from hpcddp.checks.engine_subject import EngineSubject
from hpcddp.checks.health.engine_loop import EngineLoop
from hpcddp.checks.monitor import Monitor
from hpcddp.checks.stalls import watching
from hpcddp.checks.subject import Subject
from hpcddp.config.options import DEFAULT_STALL_TIMEOUT, parse_interval
from hpcddp.config.settings import CheckConfig
from hpcddp.engine.engine import Engine
from hpcddp.errors import EXIT_PARITY, UNKNOWN_STEP, UsageError
from hpcddp.launch.logs import log
from hpcddp.record import Record
from hpcddp.world import World


def _engine_of(world: object, model: object, optimizer: Optimizer | None) -> Engine | None:
    if not isinstance(world, World):
        raise UsageError(f"the first argument is a {type(world).__name__}; give the world from hpcddp.init() first.")
    if isinstance(model, Engine):
        return model
    engine: Engine | None = vars(optimizer).get("hpcddp_engine") if optimizer is not None else None
    if engine is None and not isinstance(model, nn.Module):
        raise UsageError(f"the model is a {type(model).__name__}; give a torch.nn.Module or an hpcddp Engine.")
    return engine


def _patterns(ignore_tensors: Sequence[str], engine: Engine | None) -> tuple[str, ...]:
    given = [ignore_tensors] if isinstance(ignore_tensors, str) else ignore_tensors
    return (*given, *(engine.parallel.ignored if engine else ()))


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
            result = self._record.result
            if result.findings:
                self._record.finish(result.exit_status or EXIT_PARITY)
        if error is None and not result.findings:
            if result.last_verified_step is None:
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
    health: Literal["warn", "fail", "off"] = "warn",
) -> Watch:
    """Check parity on the optimizer's steps, raising `ParityError` on every rank. Every rank must call it.

    Args:
        model: a plain, DDP or FSDP model with its `optimizer`, or an `Engine`.
        every: steps between checks, or "auto" to keep their cost under 2%.
        out: a run's folder for the result and snapshots. Without it nothing is written.
        audit: also check that the reduced gradient is the mean of the ranks' own.
        ignore_tensors: patterns of names that rightly differ by rank.
        stall_timeout: seconds without progress that end the job. Without it, a stall only gets a warning.
        health: what becomes of the health check's findings: "warn", "fail" or "off".
    """
    engine = _engine_of(world, model, optimizer)
    if health not in ("warn", "fail", "off"):
        raise UsageError(f"health {health!r} is unknown; use warn, fail or off.")
    ignore = _patterns(ignore_tensors, engine)
    config = CheckConfig(every=parse_interval(every), audit=audit, ignore=ignore, health=health)
    if engine is None and not isinstance(optimizer, Optimizer):
        raise UsageError("watch checks on optimizer.step(); give the model's torch.optim optimizer too.")
    record = Record(world.job, world.backend.name, "unknown" if engine is None else engine.parallel.config.strategy)
    if out is not None:
        record.claim(os.fspath(out), fix="give another `out`")
        record.start("watch", {"parity_every": every, "audit": audit, "health": health}, {})
    stack = ExitStack()
    timeout = DEFAULT_STALL_TIMEOUT if stall_timeout is None else stall_timeout
    stack.enter_context(watching(record, timeout, fatal=stall_timeout is not None))
    if engine is not None:
        stack.enter_context(_monitoring_engine(record, config, engine))
    else:
        assert isinstance(model, nn.Module) and optimizer is not None
        script_hooks = ScriptHooks(record, config)
        script_hooks.attach_to(model, stepping_optimizer(optimizer))
        stack.push(lambda kind, *_: script_hooks.finish() if kind is None else script_hooks.abandon())
    return Watch(world, record, stack)


@contextmanager
def _monitoring_engine(record: Record, config: CheckConfig, engine: Engine) -> Iterator[None]:
    engine.parallel.ignored[:] = config.ignore  # save_checkpoint must leave them alone too
    subject = EngineSubject(engine, config.audit)
    subject.note_buffers()
    loaders = LoaderOrder(lambda: engine.steps)
    subject.loop = EngineLoop(engine)
    subject.loop.observers.append(loaders.mistakes)
    monitor = Monitor(record, subject, config)
    with engine.add_hook(monitor), closing(subject), loaders.following():
        yield
    if record.result.steps and not record.result.findings:
        monitor.finish()


def check_parity(
    world: World, model: nn.Module | Engine, optimizer: Optimizer | None = None, *, ignore_tensors: Sequence[str] = ()
) -> dict[str, Any]:
    """Check once, between steps, that replicas agree and are finite. Every rank must call it.

    Raises `ParityError` on every rank, or returns the `checks` of result.json, which say how much was compared.
    """
    engine = _engine_of(world, model, optimizer)
    subject: Subject
    if engine is not None:
        subject = EngineSubject(engine)
    else:
        assert isinstance(model, nn.Module)
        counts = [state["step"] for state in (optimizer.state.values() if optimizer else ()) if "step" in state]
        steps = world.job.channel.broadcast(int(counts[0]) if counts else UNKNOWN_STEP)
        subject = ScriptSubject(world.job, [model], optimizer, ScriptCapture(audit=False), steps)
        subject.follow_averaging()
    record = Record(world.job, world.backend.name, "unknown")
    monitor = Monitor(record, subject, CheckConfig(ignore=_patterns(ignore_tensors, engine), health="off"))
    monitor.check_now(gradients=engine is None or not engine.mid_step)
    return dict(record.result.to_dict()["checks"])
