"""The pass that extracts XLA graphs for the Neuron compiler. Its values are garbage: nothing is checked or written."""

import itertools
import re
import shutil
import subprocess

from hpcddp.backends.environment import compiler_environment
from hpcddp.backends.known_answer import wrong_values
from hpcddp.checks.engine_subject import EngineSubject, GradientCapture
from hpcddp.checks.replay.check import replay_checks
from hpcddp.checks.replicas.summary import LocalDigests
from hpcddp.config.settings import CheckConfig
from hpcddp.errors import HpcddpError, UsageError, counted
from hpcddp.launch.job import Job
from hpcddp.launch.logs import log
from hpcddp.tensors.traced_digests import sees_planted_changes
from hpcddp.training.average import start_average
from hpcddp.training.own_methods import OwnMethods
from hpcddp.training.reference import runs_unasked, trace_reference
from hpcddp.training.run_plan import RunPlan
from hpcddp.world import World

COMPILER = "neuron_parallel_compile"
_STEPS = 10


def check_compiler() -> None:
    """Refuse --precompile where the compiler's driver is missing."""
    if shutil.which(COMPILER) is None:
        raise UsageError(
            f"--precompile needs {COMPILER}, which is not on PATH; activate the environment that has torch-neuronx."
        )


def extract_graphs(world: World, run_plan: RunPlan) -> None:
    """Trace the steps and the evaluation that a run would. Every rank must call it."""
    log.info("extracting graphs: values are garbage in this pass, so nothing is checked or saved")
    engine = run_plan.build_engine(world)
    if run_plan.options.audit:  # capturing gradients is part of the graph
        GradientCapture(engine)
    own, average = OwnMethods(run_plan, engine), start_average(engine, run_plan)
    subject = EngineSubject(engine)
    for replay in replay_checks(subject, CheckConfig.from_options(run_plan.options), run_plan.workload):
        replay.rehearse()
    unasked = runs_unasked(run_plan, engine)
    steps = range(1, min(_STEPS, run_plan.last_step) + 1)
    for microbatches in run_plan.open_batches(engine).stream(steps, workers=0, pin=False):
        own.take_step(microbatches)
        if unasked and engine.steps == 1:
            trace_reference(run_plan, engine)
        if average is not None:
            average.update()
    if run_plan.options.compare_params:
        sees_planted_changes(world.device)
        LocalDigests(world.rank, subject.tensors(), set()).message([], traced=True)
    if run_plan.held_out is not None:
        engine.evaluate(itertools.islice(run_plan.evaluation_batches(engine.data_rank), 2))
    wrong_values(world.device)
    world.backend.synchronize()


def compile_graphs(job: Job) -> None:
    """Compile the extracted graphs, once on each node. Every rank must call it."""
    log.info("compiling them, once on each node")
    job.channel.barrier()
    job.channel.together(lambda: _run_compiler() if job.topology.local_rank == 0 else None)
    log.info("compiled; run the same command on the same hosts without --precompile")


def _run_compiler() -> None:
    # Its documented form names the training command, which this phase has no use for.
    command = [COMPILER, "--command", "compile", "true"]
    failed = 0
    with subprocess.Popen(
        command, env=compiler_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            total = re.search(r"Total failed compilations: (\d+)", line)
            if total:
                failed += int(total[1])
    if process.returncode:
        raise HpcddpError(
            f"{COMPILER} --command compile ended with status {process.returncode}; its messages are above."
        )
    if failed:  # some of its releases exit with 0 all the same
        raise HpcddpError(f"{COMPILER} could not compile {counted(failed, 'graph')}; its messages are above.")
