"""The pass that extracts XLA graphs for the Neuron compiler. Its values are garbage: nothing is checked or written."""

import itertools
import shutil
import subprocess

from hpcddp.backends.environment import compiler_environment
from hpcddp.backends.known_answer import wrong_values
from hpcddp.checks.reduction.checksum import ReductionAudit
from hpcddp.errors import HpcddpError, UsageError
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log
from hpcddp.training.run_plan import RunPlan
from hpcddp.world import World

COMPILER = "neuron_parallel_compile"
_STEPS = 10


def check_compiler() -> None:
    if shutil.which(COMPILER) is None:
        raise UsageError(
            f"--precompile needs {COMPILER}, which is not on PATH; activate the environment that has torch-neuronx."
        )


def extract_graphs(world: World, run_plan: RunPlan) -> None:
    log.info("extracting graphs: values are garbage in this pass, so nothing is checked or saved")
    engine = run_plan.build_engine(world)
    if run_plan.options.audit:  # capturing gradients is part of the graph
        reduction_audit = ReductionAudit(world.job, engine._strategy.names.shapes)
        reduction_audit.armed = True
        engine._strategy.hook_gradients(lambda name, _, gradient: reduction_audit.capture(name, gradient))
        engine._strategy.on_begin.append(reduction_audit.forget)
    steps = run_plan.steps_of(engine.data_rank)
    for step in range(1, min(_STEPS, run_plan.last_step) + 1):
        engine.forward_backward_parts(steps.load(step))
        engine.step()
    if run_plan.held_out is not None:
        engine.evaluate(itertools.islice(run_plan.evaluation_batches(engine.data_rank), 2))
    wrong_values(world.device)
    world.backend.synchronize()


def compile_graphs(job: Job) -> None:
    def run() -> None:
        if job.topology.local_rank:
            return
        if status := subprocess.run([COMPILER, "--command", "compile"], env=compiler_environment()).returncode:
            raise HpcddpError(f"{COMPILER} --command compile ended with status {status}; its messages are above.")

    log.info("compiling them, once on each node")
    job.channel.barrier()
    job.channel.together(run)
    log.info("compiled; run the same command on the same hosts without --precompile")
