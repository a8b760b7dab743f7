"""`llm` on records of mixed length, beside Hugging Face's Trainer and TRL's SFTTrainer."""

import json
import statistics

from benchmarks.commands import ours, torchrun
from benchmarks.table import same_loss, show
from benchmarks.turns import RANKS, jobs, race, ratio, sized

ROUNDS = 3
PEERS = {
    "random": ("Trainer, padded", "≥ 1.5"),
    "group_by_length": ("Trainer, padded, batches grouped by length", "≥ 1.5"),
    "packed": ("TRL's SFTTrainer, packed", "≥ 1.1"),
}


def language(scratch):
    from benchmarks import chats

    compare(scratch, "8M Llama", chats.miniature(scratch), PEERS, chats.write, rows=sized(3, 1), context=1024)


def language_135m(scratch):
    """It has one peer, since all the jobs wait in memory for their turns."""
    from benchmarks import chats

    peers = {"packed": (PEERS["packed"][0], "≥ 1.4")}
    compare(scratch, "SmolLM2-135M on text records", chats.published(), peers, chats.write_texts, rows=1, context=1024)


def compare(scratch, name, model, peers, write, rows, context):
    """All take as many steps over one epoch of the same records, so their batches have as many tokens on average."""
    import torch
    import transformers

    from benchmarks import chats
    from benchmarks.trainers import RATE

    steps = 1 + sized(ROUNDS, 2)
    sample = json.loads(chats.tokenize(model, write(scratch / "sample.jsonl", 200), context, scratch).read_text())
    batch = int(rows * context / statistics.mean(len(record["input_ids"]) for record in sample))
    data = write(scratch / "chats.jsonl", steps * RANKS * batch)
    tokens = chats.tokenize(model, data, context, scratch)
    held_out = chats.tokenize(model, write(scratch / "held.jsonl", 4, seed=1), context, scratch)
    before = chats.held_out_loss(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), held_out
    )

    options = f"--workload llm --base-model {model} --data {data} --holdout 0 --context {context} --batch-size {rows}"
    arguments = [f"{options} --lr {RATE} --schedule constant --clip-norm 0 --checkpoint-every off".split()]
    arguments += [[kind, model, tokens, rows if kind == "packed" else batch, context] for kind in peers]
    commands = [ours(), *[torchrun("benchmarks.trainers")] * len(peers)]
    with jobs(*commands, HPCDDP_CACHE=str(scratch), BENCHMARK_HELD_OUT=str(held_out)) as running:
        own, *others = race(list(zip(running, arguments)), block=1, rounds=ROUNDS, turns=1, warm_up=1)

    def rates(result):
        return [sum(note["tokens"] for note in notes) / took for notes, took in zip(result.notes, result.seconds)]

    def peak(result):
        return max(note["peak"] for note in result.notes[-1])

    measure = f"`llm`, {name}: trained tokens a second"
    for (beside, target), other in zip(peers.values(), others):
        # The batches differ, so the held-out losses need only have moved alike.
        note = same_loss(f"{measure}, {beside}", own.loss, other.loss, 0.1 * abs(before - own.loss))
        detail = f"{statistics.median(rates(own)):,.0f} against {statistics.median(rates(other)):,.0f}"
        show(measure, beside, target, ratio(rates(own), rates(other)), f"{detail}{note}, from {before:.5g}")
    leanest, (beside, _) = min(zip(map(peak, others), peers.values()))
    detail = f"{peak(own) / 1e6:,.0f} MB against {', '.join(f'{peak(other) / 1e6:,.0f}' for other in others)}"
    show(
        f"`llm`, {name}: peak memory of a rank",
        f"the leanest: {beside}",
        "≤ 0.6",
        ratio([peak(own)], [leanest]),
        detail,
    )
