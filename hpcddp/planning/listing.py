"""A plan as text, and the command that submits its best layout."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from hpcddp.errors import counted, format_bytes
from hpcddp.instances import GPU_INSTANCES
from hpcddp.launch.signals import DEFAULT_SIGNAL_LEAD, MAX_SIGNAL_LEAD
from hpcddp.planning.choices import layout_words
from hpcddp.planning.layouts import Candidate, Plan
from hpcddp.planning.machine import USABLE, Machine

_SHOWN = 6  # in each list
_HEADINGS = ("weights", "gradients", "optimizer", "~activations", "~other", "~total")
_SCRIPTS = {"trn1.32xlarge": "trn1", "trn1n.32xlarge": "trn1n", "trn2.48xlarge": "trn2"}
_WRITTEN_PER_SECOND = 500e6  # bytes; under half of what the file system of docs/trainium.md gives
_STEP_SECONDS = 120  # allowed for the step that is running when a job is asked to stop


def plan_text(plan: Plan, everything: bool) -> str:
    """The layouts that fit, those that do not, and those that cannot run."""
    machine, weights = plan.machine, list(plan.outline.model.parameters())
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    lines = [
        f"{sum(weight.numel() for weight in weights):,} parameters, {trained:,} of them trained; global batch "
        f"{plan.global_batch_size:,}",
        f"{counted(machine.ranks, 'rank')} on {counted(machine.nodes, 'node')}, {machine.backend} backend; a layout "
        f"fits in {format_bytes(machine.usable_memory)}, which is {USABLE:.0%} of a rank's "
        f"{format_bytes(machine.rank_memory)}",
    ]
    most = None if everything else _SHOWN
    lists = {
        "Layouts that fit, best first:": _table(plan.fitting[:most], machine),
        "Layouts that may fit, since their activations are not counted:": _table(plan.uncounted[:most], machine),
        "Too large, with whichever options save the most:": _table(plan.too_large[:most], machine),
        "Cannot run:": [_refusal(reason, names) for reason, names in plan.refused.items()][:most],
    }
    for (heading, rows), whole in zip(lists.items(), (plan.fitting, plan.uncounted, plan.too_large, plan.refused)):
        if rows:
            lines += ["", heading, *(f"  {row}" for row in rows)]
        if most is not None and len(whole) > most:
            lines.append(f"  and {len(whole) - most} more, which --all lists")
    return "\n".join([*lines, "", *_notes(plan)])


def _table(candidates: Sequence[Candidate], machine: Machine) -> list[str]:
    if not candidates:
        return []
    rows = ["  ".join(f"{heading:>12}" for heading in _HEADINGS) + "  layout"]
    for candidate in candidates:
        memory = candidate.memory
        cells = dict(zip(_HEADINGS, map(format_bytes, (*astuple(memory), memory.total))))
        if candidate.uncounted:
            cells |= {"~activations": "?", "~total": f"> {cells['~total']}"}
        figures = "  ".join(f"{cell:>12}" for cell in cells.values())
        remarks = [candidate.doubt] if candidate.doubt else []
        if memory.total > machine.usable_memory:
            remarks.insert(0, _excess(candidate, machine))
        words = " ".join(layout_words(candidate.config))
        rows.append(f"{figures}  {words}" + (f"  ({'; '.join(remarks)})" if remarks else ""))
    return rows


def _excess(candidate: Candidate, machine: Machine) -> str:
    over = f"{format_bytes(candidate.memory.total - machine.usable_memory)} over"
    return f"{over}, and too large before any activations" if _state_too_large(candidate, machine) else over


def _state_too_large(candidate: Candidate, machine: Machine) -> bool:
    memory = candidate.memory
    return memory.weights + memory.gradients + memory.optimizer > machine.usable_memory


def _refusal(reason: str, names: Sequence[str]) -> str:
    others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
    return f"{names[0]}{others}: {reason}"


def _notes(plan: Plan) -> list[str]:
    notes = [
        "The figures are for the largest rank. Those marked ~ are estimates, and the others are exact, from shapes.",
        "Other is gathered weights, the optimizer's temporaries and, on CPUs, a checkpoint's copy of the state.",
    ]
    first = next(iter(plan.fitting + plan.too_large), None)
    if first and first.kernels:
        notes.append(f"The first layout's attention is {first.kernels.attention}, and its loss {first.kernels.loss}.")
    if first and first.config.compile:
        notes.append("Activations are counted as without --compile, under which a block keeps less.")
    if plan.machine.choice.on_neuron:
        notes.append("Neuron's compiler may keep more or less than this, and its code and scratch space are left out.")
    if plan.fitting and (lead := _signal_lead(plan)) > DEFAULT_SIGNAL_LEAD:
        notes.append(
            f"A checkpoint has {format_bytes(plan.checkpoint_bytes)}, so the job stops {lead:,} s before its time "
            f"limit. That is enough for a file system that writes {_WRITTEN_PER_SECOND / 1e6:.0f} MB/s."
        )
    return notes + gaps(plan)


def _signal_lead(plan: Plan) -> int:
    """How long before its time limit the job must be asked to stop, so that its last checkpoint gets written."""
    minutes = math.ceil((_STEP_SECONDS + plan.checkpoint_bytes / _WRITTEN_PER_SECOND) / 60)
    return min(60 * minutes, MAX_SIGNAL_LEAD)


def gaps(plan: Plan) -> list[str]:
    """What could not be found out about this workload."""
    outline, found = plan.outline, []
    if outline.state_problem:
        found.append(
            f"The optimizer's state is a guess, twice the gradients: it cannot step without values "
            f"({outline.state_problem})."
        )
    for problem in dict.fromkeys(each.uncounted for each in plan.uncounted + plan.too_large if each.uncounted):
        found.append(f"Activations are not counted where no step could be traced ({problem}).")
    return found


def nothing_fits(plan: Plan) -> str:
    """Why a plan has no layout to take, and what might help."""
    if plan.uncounted:
        return (
            f"no layout is known to fit, since no step could be traced ({plan.uncounted[0].uncounted}). To see "
            f"whether one does, train a few steps with it, such as {' '.join(layout_words(plan.uncounted[0].config))}."
        )
    if not plan.too_large:
        reason, names = next(iter(plan.refused.items()))
        return f"no layout can run on these ranks. {_refusal(reason, names)}"
    nearest = plan.too_large[0]
    shorter = "" if _state_too_large(nearest, plan.machine) else "use shorter samples, "
    return (
        f"no layout fits: the smallest, {' '.join(layout_words(nearest.config))}, needs about "
        f"{format_bytes(nearest.memory.total)} on a rank, which may use {format_bytes(plan.machine.usable_memory)}. "
        f"Train fewer parameters, as LoRA does, {shorter}or ask for more or larger nodes."
    )


def submit_command(plan: Plan, instance: str, words: Sequence[str]) -> str:
    """The shell line for the best layout. `words` are the user's other options of `train`."""
    machine = plan.machine
    options = [*words, *layout_words(plan.fitting[0].config), "--global-batch-size", str(plan.global_batch_size)]
    script = Path(f"slurm/{_SCRIPTS.get(instance)}_2node.sh")
    known, lead = machine.choice.hardware.instance, _signal_lead(plan)
    if known is not None and machine.ranks_per_node == known.ranks and script.is_file():
        nodes = [] if machine.nodes == 2 else ["--nodes", str(machine.nodes)]
        signal = [f"--signal=B:USR1@{lead}"] if lead > DEFAULT_SIGNAL_LEAD else []
        return shlex.join(["sbatch", *nodes, *signal, str(script), *options])
    where = ["--gpus-per-node" if machine.backend == "cuda" else "--tasks-per-node", str(machine.ranks_per_node)]
    if known is not None or instance in GPU_INSTANCES:
        where = ["--instance-type", instance, *where]
    if lead > DEFAULT_SIGNAL_LEAD:
        where += ["--signal-lead", str(lead)]
    command = ["python", "-m", "hpcddp", "slurm", *where, "--nodes", str(machine.nodes), "--", "train", *options]
    return f"{shlex.join(command)} | sbatch"
