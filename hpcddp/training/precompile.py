"""The pass that extracts XLA graphs for the Neuron compiler. Its values are garbage: nothing is checked or written."""

import itertools
import shutil
import subprocess

from hpcddp.backends.environment import compiler_environment
from hpcddp.backends.known_answer import wrong_values
from hpcddp.errors import HpcddpError, UsageError
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log
from hpcddp.parity.audit import Auditor
from hpcddp.training.recipe import Recipe
from hpcddp.world import World

COMPILER = "neuron_parallel_compile"
_STEPS = 10


def check_compiler() -> None:
    if shutil.which(COMPILER) is None:
        raise UsageError(
            f"--precompile needs {COMPILER}, which is not on PATH; activate the environment that has torch-neuronx."
        )


def extract_graphs(world: World, recipe: Recipe) -> None:
    log.info("extracting graphs: values are garbage in this pass, so nothing is checked or saved")
    engine = recipe.build_engine(world)
    if recipe.options.audit:  # capturing gradients is part of the graph
        auditor = Auditor(world._job, engine._strategy.names.shapes)
        auditor.armed = True
        engine._strategy.hook_gradients(lambda name, _, gradient: auditor.capture(name, gradient))
        engine._strategy.on_begin.append(auditor.forget)
    steps = recipe.steps_of(engine.data_rank)
    for step in range(1, min(_STEPS, recipe.last_step) + 1):
        engine.forward_backward_parts(steps.load(step))
        engine.step()
    if recipe.held_out is not None:
        engine.evaluate(itertools.islice(recipe.evaluation_batches(engine.data_rank), 2))
    wrong_values(world.device)
    world._backend.synchronize()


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
