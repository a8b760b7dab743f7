"""The parts of `make bench-gpu`, each of which prints some rows of the table."""

import json
import shutil
import statistics
from functools import partial
from typing import get_args, get_type_hints

from benchmarks import pairs
from benchmarks.table import failures, same_loss, show, versus
from hpcddp.config.options import Options
from tests.launching import ROOT

_PEER = "TRL with Liger"
_1B, _8B = "Llama 3.2 1B's shape, all weights", "Llama 3.1 8B's shape, LoRA"
_EXPERTS = "Qwen3-30B-A3B's shape with 12 layers, LoRA"
_LORA = {"shape": "8b", "rows": 2, "lora_rank": 16}
_NO_CHECKPOINT = ("--checkpoint-every", "off")
# The hardware suite is cut in two, so that each half fits in a part.
_KERNEL_TESTS = "kernel or compiling or digests or flipped"


def _one(value):
    return value, value, value


def card(bench):
    """Comes first, because a card that is held below its usual clock makes every absolute figure too low."""
    found = bench.result("card", "card", bench.device)
    low, middle, high = statistics.quantiles(found["tflops"])
    show(f"{found['name']}: TFLOP/s of bf16 products", "", "", (middle, low, high), "the targets assume about 790")
    for name, (digesting, summing) in found["reading"].items():
        versus(f"Digests of {name}: share of the bandwidth", "`sum`", "≥ 0.5", digesting, summing, faster=True)


def _learned_alike(measure, ours, theirs):
    """Describes two runs on the same batches. Unless they learned alike, their speeds say nothing, so that fails."""
    start, drop = theirs.first["loss"], theirs.first["loss"] - theirs.last["loss"]
    same_loss(f"{measure}, first step", ours.first["loss"], start, 0.002 * start)
    note = same_loss(measure, ours.last["loss"], theirs.last["loss"], 0.002 * start + 0.1 * abs(drop))
    # Adapters start from other random values on each side, so their gradients agree only in size.
    if not 0 < theirs.first["norm"] / 1.5 < ours.first["norm"] < theirs.first["norm"] * 1.5:
        failures.append(f"{measure}: the first gradient norms are {ours.first['norm']} and {theirs.first['norm']}")
    norms = (f"{each.first['norm']:.3g} to {each.last['norm']:.3g}" for each in (ours, theirs))
    return f"{note}, from {start:.5g}; gradient norm {' against '.join(norms)}"


def _speed(measure, ours, target):
    detail = [f"gradient norm {ours.last['norm']:.3g}"]
    detail += [f"mfu {ours.metrics['mfu']:.2f}"] if "mfu" in ours.metrics else []
    detail += [f"kernels {ours.kernels}"] if ours.kernels else []
    show(f"{measure}: thousands of tokens a second", "", target, _one(ours.rate / 1000), "; ".join(detail))


def beside_peer(bench, measure, absolute, relative="≥ 1.3", **settings):
    """hpcddp has its default checks, and writes its run's folder."""
    work = bench.work(steps=40, warm_up=10, **settings)
    ours = bench.ours(work, *_NO_CHECKPOINT)
    _speed(measure, ours, absolute)
    theirs = bench.fastest_peer(work)
    detail = f"{ours.rate:,.0f} against {theirs.rate:,.0f} ({theirs.name}){_learned_alike(measure, ours, theirs)}"
    show(f"{measure}: tokens a second", _PEER, relative, _one(ours.rate / theirs.rate), detail)
    detail = f"{ours.peak / 2**30:.1f} GiB against {theirs.peak / 2**30:.1f}"
    show(f"{measure}: peak memory", _PEER, "≤ 1", _one(ours.peak / theirs.peak), detail)


def fp8(bench):
    measure = f"{_8B}, fp8"
    if "fp8" not in get_args(get_type_hints(Options)["precision"]):
        return show(measure, "", "≥ 25", "not measured: `--precision fp8` does not exist")
    if bench.small:
        return show(measure, "", "≥ 25", "not measured: fp8 needs a GPU")
    work = bench.work(steps=100, warm_up=10, **_LORA)
    options = ("--eval-data", work.path("held-out.jsonl"), *_NO_CHECKPOINT)
    narrow, usual = (bench.ours(work, *options, "--precision", name, name=name) for name in ("fp8", "bf16"))
    _speed(measure, narrow, "≥ 25")
    losses = [each.metrics["eval"]["loss"] for each in (narrow, usual)]
    detail = f"{losses[0]:.5g} against {losses[1]:.5g}, at {narrow.rate / usual.rate:.2f} times the speed"
    return show(f"{measure}: held-out loss", "bf16", "≤ 1.01", _one(losses[0] / losses[1]), detail)


def checks(bench):
    """The timed steps hold one whole period of the replay check, which is the longest of any."""
    work, measure = bench.work("1b", rows=8, steps=421, warm_up=20), f"{_1B}: a step with the default checks"
    checked = bench.ours(work, *_NO_CHECKPOINT)
    plain = bench.ours(work, *_NO_CHECKPOINT, "--no-compare-params", "--health", "off", name="unchecked")
    detail = f"{checked.rate:,.0f} tokens a second against {plain.rate:,.0f}{_learned_alike(measure, checked, plain)}"
    show(measure, "checks off", "≤ 1.02", _one(plain.rate / checked.rate), detail)


def start(bench):
    """Each side runs twice, and the first run fills the caches of files and kernels. hpcddp saves as by default."""
    work = bench.work(steps=3, warm_up=1, **_LORA)
    ours = [bench.ours(work) for _ in range(2)][-1]
    show(f"{_8B}: seconds from the last step to exit", "", "≤ 5", _one(ours.to_exit))
    theirs = [bench.peer(work, bench.attentions()[0]) for _ in range(2)][-1]
    detail = f"{ours.to_first_step:.1f} s against {theirs.to_first_step:.1f}"
    ratio = _one(ours.to_first_step / theirs.to_first_step)
    show(f"{_8B}: launch to the end of the first step", _PEER, "≤ 1", ratio, detail)


def dpo(bench):
    """Compiling is under the clock in hpcddp's first run, so a second one with a warm cache counts."""
    work = bench.work("1b", rows=8, steps=50, warm_up=0)

    def measure(role, epoch):
        for _ in range(2 if role == "ours" else 1):
            output = bench.run(role, "-m", "benchmarks.pairs", role, epoch)
        return json.loads(output.rpartition("RESULT")[2].splitlines()[0])

    model, data = (str(work.path(name)) for name in ("model", "pairs.jsonl"))
    epoch = pairs.Epoch(model, data, bench.device, work.context, work.steps, microbatches=1)
    pairs.compare(_1B, measure, epoch, [("precomputed", 2), ("precomputed", 6)])


def hardware_tests(bench, which, sample):
    """Runs some of the hardware suite on one rank. At the small size only `sample` runs."""
    results = bench.folder / bench.part
    shutil.rmtree(results, ignore_errors=True)
    selection = f"({which}) and {sample}" if bench.small else which
    variables = {"HPCDDP_BACKEND": bench.device, "HPCDDP_RANKS": "1", "HPCDDP_RESULTS": str(results)}
    variables["HPCDDP_LAUNCHER"] = "env"  # one rank needs no MPI
    output = bench.run("pytest", "-m", "pytest", "-q", "tests/hardware", "-k", selection, cwd=ROOT, **variables)
    show(f"The hardware suite, `{bench.part}`", "", "", output.strip().rpartition("\n")[2])


PARTS = {
    "card": card,
    "1b": partial(beside_peer, measure=_1B, absolute="≥ 65", shape="1b", rows=8),
    "8b": partial(beside_peer, measure=_8B, absolute="≥ 18", **_LORA),
    "8b-recomputed": partial(
        beside_peer, measure=f"{_8B}, recomputed", absolute="", relative="", recompute=True, **_LORA
    ),
    "experts": partial(beside_peer, measure=_EXPERTS, absolute="", **_LORA | {"shape": "experts"}),
    "fp8": fp8,
    "dpo": dpo,
    "checks": checks,
    "start": start,
    "kernel-tests": partial(hardware_tests, which=_KERNEL_TESTS, sample="digests"),
    "other-tests": partial(hardware_tests, which=f"not ({_KERNEL_TESTS})", sample="doctor"),
}
