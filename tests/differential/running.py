"""A case as `hpcddp train` commands, run in these processes."""

import io
import random
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest.mock import patch

from safetensors.torch import save_file

from hpcddp.cli import main
from tests.differential.cases import OPTIONS, Layout
from tests.differential.plain_loop import fresh_model, initial_weights
from tests.differential.workload import Generated

ALWAYS = "--backend cpu --log-interval 1 --parity-every 1 --stall-timeout 40"


@dataclass
class Ending:
    """Of the last command that ran. Every rank gets the same."""

    statuses: list[int]  # by rank
    errors: str  # what all ranks wrote to stderr
    layout: Layout


class Tee(io.StringIO):
    """Text must also reach the real stream, since an abort leaves nobody to read this one."""

    def write(self, text):
        sys.__stderr__.write(text)
        return super().write(text)


def balance(case, stages):
    """Cuts fall between the layers of one trait where they can."""
    model = fresh_model(case)
    paths = [path for path, _ in getattr(model, "body", model).named_modules(remove_duplicate=False)]
    names = [path for path in paths if path and "." not in path]
    draw = random.Random(case.seed)
    inside = {index for index, name in enumerate(names) if name[-1].isdigit() and not name.endswith("_0")}
    places = sorted(range(1, len(names)), key=lambda index: draw.random() - 0.7 * (index in inside))
    cuts = [0, *sorted(places[: stages - 1]), len(names)]
    return ",".join(str(end - start) for start, end in zip(cuts, cuts[1:]))


def command_line(case, last, layout):
    words = [
        f"--workload tests.differential.workload:Generated --traits={','.join(case.traits)} --held-out {case.held_out}",
        f"--seed {case.seed} --steps {last} --global-batch-size {case.batch} --microbatches {case.microbatches}",
        ALWAYS,
        *layout.flags(),
        *(OPTIONS[name][1] for name in case.options),
    ]
    if case.split_blocks:
        words.append("--split-blocks")
    if layout.stages:
        words.append(f"--balance {balance(case, layout.stages)}")
    if "snapshot" not in case.options:
        words.append("--cleanup")
    if "resume" not in case.options and "predict" not in case.options:
        words.append("--checkpoint-every off")
    return " ".join(words).split()


def commands(case, out):
    """Each with its layout. `evaluate` goes back to the first."""
    start = ["--init-from", f"{out}.safetensors"] if "warm_start" in case.options else []
    for index, (last, layout) in enumerate(case.legs()):
        yield [*command_line(case, last, layout), *(["--resume"] if index else start), "--out", str(out)], layout
    if "predict" in case.options:
        layout = case.layout
        flags = [flag for flag in layout.flags() if "schedule" not in flag]
        flags += [f"--balance {balance(case, layout.stages)}"] if layout.stages else []
        yield f"evaluate {out} --backend cpu --predictions {out}.h5 {' '.join(flags)}".split(), layout


def by_module(case):
    def runs_unasked(run_plan, engine):
        return "by_module" in case.options and not (engine.steps or run_plan.method("train_step"))

    return patch("hpcddp.training.reference.runs_unasked", runs_unasked)


def run_case(job, case, out):
    """Stops at the first command that fails."""
    if "warm_start" in case.options:
        job.channel.on_root(lambda: save_file(initial_weights(case), f"{out}.safetensors"))
    for words, layout in commands(case, out):  # noqa: B007
        Generated.resuming = "--resume" in words
        if job.rank == 0:
            print("hpcddp", *words, flush=True)
        with redirect_stdout(io.StringIO()), redirect_stderr(Tee()) as errors, by_module(case):
            try:
                status = main(words)
            except Exception:  # every rank has one, or hpcddp would have aborted the job
                traceback.print_exc()
                status = 1
        statuses, texts = zip(*job.channel.allgather((status, errors.getvalue())))
        if any(statuses):
            break
    return Ending(list(statuses), "".join(dict.fromkeys(texts)), layout)
