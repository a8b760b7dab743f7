"""Planting faults in `train` through the engine's public hooks. They run before the checks' own."""

from functools import partial

from hpcddp.engine.hooks import Hook
from hpcddp.training.run_plan import RunPlan


def hook_engines(monkeypatch, **actions):
    """Give each engine that `train` builds a hook: `before_step`, `on_gradients` or `after_step`, taking the engine."""
    build = RunPlan.build_engine

    def build_with_hook(run_plan, *arguments):
        engine = build(run_plan, *arguments)
        hook = Hook()
        for name, action in actions.items():
            setattr(hook, name, partial(action, engine))
        engine.add_hook(hook)
        return engine

    monkeypatch.setattr(RunPlan, "build_engine", build_with_hook)


def at_step(monkeypatch, step, action, times=1):
    """Run `action(engine)` just after the optimizer has taken this step."""

    def after_step(engine):
        nonlocal times
        if engine.steps == step and times:
            times -= 1
            action(engine)

    hook_engines(monkeypatch, after_step=after_step)
