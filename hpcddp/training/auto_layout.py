"""`--strategy auto`: the first layout of the plan for this job's ranks, or the one that the run already has."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from hpcddp.checkpointing.checkpoints import Checkpoint
from hpcddp.config.options import Options
from hpcddp.config.settings import EngineConfig
from hpcddp.errors import UsageError, format_bytes
from hpcddp.launch.logs import log
from hpcddp.planning import listing
from hpcddp.planning.choices import fixed_config, keeps_fixed, layout_words
from hpcddp.planning.layouts import Plan, make_plan
from hpcddp.planning.machine import Machine
from hpcddp.planning.outline import outline_workload
from hpcddp.training.resume import saved_layout
from hpcddp.training.run_plan import Samples, build_optimizer
from hpcddp.workloads.llm import Llm
from hpcddp.world import World


def plan_workload(
    machine: Machine, options: Options, workload: Any, samples: Callable[[], Samples], global_batch_size: int
) -> Plan:
    """The one plan that `plan` prints and `--strategy auto` takes from."""
    fused = getattr(workload, "hpcddp_fused_optimizer", False) and machine.backend in ("cpu", "cuda")
    optimizer, mixed = partial(build_optimizer, options, fused=fused), fixed_config(options).precision != "fp32"
    outline = outline_workload(workload, optimizer, lambda count: samples().first_samples(count), as_stored=mixed)
    return make_plan(machine, outline, options, global_batch_size)


def choose_layout(
    world: World, options: Options, workload: Any, start: Checkpoint | None, samples: Samples, batch: int
) -> EngineConfig:
    """Every rank must call it, since the workload's `model()` may expect them all. They get rank 0's answer."""
    job, backend = world.job, world.backend
    layout = None if start is None else saved_layout(start, job.size, backend.name)
    if layout is not None and keeps_fixed(layout, options):
        config = replace(fixed_config(options), **layout)
        log.info(f"--strategy auto keeps the run's layout: {' '.join(layout_words(config))}")
        return config

    memory = min(job.channel.allgather(backend.capacity()))
    machine = Machine(backend.choice, len(job.topology.nodes), job.size, memory)
    with job.progress.long("choosing a layout"):
        plan = job.channel.together(lambda: plan_workload(machine, options, workload, lambda: samples, batch))

    def take_first() -> EngineConfig:
        # A workload of one's own may well be one that no plan can trace, such as any with a train_step.
        best = next(iter(plan.fitting or ([] if isinstance(workload, Llm) else plan.uncounted)), None)
        if best is None:
            estimate = " To try a layout in spite of the estimate, name its --strategy." if plan.too_large else ""
            raise UsageError(f"--strategy auto: {listing.nothing_fits(plan)}{estimate}")
        for gap in listing.gaps(plan) if best.uncounted or plan.outline.state_problem else ():
            log.warning(f"--strategy auto may take a layout that does not fit. {gap}")
        log.info(
            f"--strategy auto takes {' '.join(layout_words(best.config))}, which needs about "
            f"{format_bytes(best.memory.total)} of a rank's {format_bytes(memory)}"
        )
        return best.config

    return job.channel.on_root(take_first)
