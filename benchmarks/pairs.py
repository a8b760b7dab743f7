"""One epoch of DPO in one process, by hpcddp or by TRL's DPOTrainer, with the starting model's pass under the clock.

Its argument is an `Epoch` as JSON. Loading, tokenizing and saving are not timed on either side.
"""

import json
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.table import same_loss, show

RATE = 5e-6


@dataclass
class Epoch:
    model: str
    data: str
    device: str
    context: int
    steps: int
    microbatches: int  # in a step
    peer: str | None = None  # "precomputed", or "live" for TRL's second model

    def pairs(self):
        return [json.loads(line) for line in Path(self.data).read_text().splitlines()]


class Clock:
    def __init__(self, device):
        self._on_gpu, self.seconds = device == "cuda", 0.0

    def timed(self, function):
        import torch

        def under_clock(*args, **kwargs):
            began = time.perf_counter()
            result = function(*args, **kwargs)
            if self._on_gpu:
                torch.cuda.synchronize()
            self.seconds += time.perf_counter() - began
            return result

        return under_clock

    def report(self, epoch, model):
        """Both sides' weights are judged alike: by how the chosen answers of some pairs stand against the rejected."""
        import torch

        on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak = torch.cuda.max_memory_allocated() if self._on_gpu else on_host
        print("RESULT", json.dumps({"seconds": self.seconds, "peak": peak, "gap": gap(epoch, model)}), flush=True)


def gap(epoch, model):
    import torch
    import transformers

    tokenizer, total, pairs = transformers.AutoTokenizer.from_pretrained(epoch.model), 0.0, epoch.pairs()[::3][:8]
    for pair in pairs:
        for side, sign in ("chosen", 1), ("rejected", -1):
            whole = pair["prompt"] + pair[side]
            encoded = tokenizer(whole) if isinstance(whole, str) else tokenizer.apply_chat_template(whole)
            tokens = torch.tensor([encoded.input_ids], device=epoch.device)
            with torch.no_grad():
                total -= sign * (tokens.numel() - 1) * model(input_ids=tokens, labels=tokens).loss.item()
    return total / len(pairs)


def ours(epoch):
    from hpcddp.cli import main
    from hpcddp.patches import replaced
    from hpcddp.world import importing

    with importing():
        from hpcddp.training.trainer import Trainer
        from hpcddp.workloads.llm import Llm

    rows = len(Llm(epoch.model, epoch.data, holdout=0, context=epoch.context, objective="dpo").rows[0])
    batch, clock, run = -(-rows // epoch.steps), Clock(epoch.device), Trainer.run

    def reporting(trainer):
        trainer._write_models = lambda: None
        status = clock.timed(run)(trainer)
        clock.report(epoch, trainer.engine.model)
        return status

    words = ["--workload", "llm", "--objective", "dpo", "--base-model", epoch.model, "--data", epoch.data]
    words += f"--backend {epoch.device} --holdout 0 --context {epoch.context} --global-batch-size {batch}".split()
    words += f"--microbatches {min(batch, epoch.microbatches)} --lr {RATE} --schedule constant".split()
    with replaced(Trainer, "run", reporting):
        assert main([*words, "--checkpoint-every", "off"]) == 0


def peer(epoch):
    """Fused AdamW, no recomputing, no logging and no files; on a GPU, bf16 products and Liger's kernels."""
    import datasets
    import torch
    import transformers
    import trl

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(epoch.model, dtype=torch.float32, use_cache=False)

    # Pairs of like length share a microbatch, which spares TRL most of its padding.
    pairs, on_gpu, clock = epoch.pairs(), epoch.device == "cuda", Clock(epoch.device)
    size = -(-len(pairs) // (epoch.steps * epoch.microbatches))
    pairs.sort(key=lambda pair: max(len(str(pair["prompt"] + pair[side])) for side in ("chosen", "rejected")))
    batches = [pairs[start : start + size] for start in range(0, len(pairs), size)]
    pairs = [pair for step in range(epoch.steps) for batch in batches[step :: epoch.steps] for pair in batch]
    config = trl.DPOConfig(
        output_dir="peer",
        per_device_train_batch_size=size,
        gradient_accumulation_steps=epoch.microbatches,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        max_length=epoch.context,
        precompute_ref_log_probs=epoch.peer == "precomputed",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=on_gpu,
        use_cpu=not on_gpu,
        use_liger_kernel=on_gpu,
        gradient_checkpointing=False,
        dataloader_pin_memory=on_gpu,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )

    class Timed(trl.DPOTrainer):
        _precompute_ref_logps = clock.timed(trl.DPOTrainer._precompute_ref_logps)

    tokenizer, dataset = transformers.AutoTokenizer.from_pretrained(epoch.model), datasets.Dataset.from_list(pairs)
    model = load().to(epoch.device)
    second = load() if epoch.peer == "live" else None
    trainer = Timed(model, second, config, train_dataset=dataset, processing_class=tokenizer)
    clock.timed(trainer.train)()
    clock.report(epoch, trainer.model)


def untrained(epoch):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(epoch.model, dtype=torch.float32)
    Clock(epoch.device).report(epoch, model.to(epoch.device))


def compare(name, measure, epoch, peers):
    """`measure` runs this program on its arguments and gives its result. `peers` are TRL's settings to try."""
    before, own = (measure(role, json.dumps(vars(epoch))) for role in ("untrained", "ours"))
    others = {
        f"{kind}, {parts} microbatches": measure(
            "peer", json.dumps(vars(epoch) | {"peer": kind, "microbatches": parts})
        )
        for kind, parts in peers
    }
    fastest, leanest = (min(others, key=lambda each: others[each][key]) for key in ("seconds", "peak"))
    title, count, moved = f"DPO, {name}: pairs a second", len(epoch.pairs()), others[fastest]["gap"] - before["gap"]
    # The steps' batches differ, so the two need only have moved alike.
    note = same_loss(title, -own["gap"], -others[fastest]["gap"], 0.3 * abs(moved)) + f", from {-before['gap']:.5g}"
    rates = ", ".join(f"{count / each['seconds']:.3g}" for each in others.values())
    ratio = others[fastest]["seconds"] / own["seconds"]
    show(title, f"TRL's fastest: {fastest}", "≥ 2", (ratio,) * 3, f"{count / own['seconds']:.3g} against {rates}{note}")
    for label, which in ("fastest", fastest), ("leanest", leanest):
        detail = f"{own['peak'] / 1e6:,.0f} MB against {others[which]['peak'] / 1e6:,.0f}"
        ratio = own["peak"] / others[which]["peak"]
        show(f"DPO, {name}: peak memory", f"TRL's {label}: {which}", "≤ 0.6", (ratio,) * 3, detail)


if __name__ == "__main__":
    {"ours": ours, "peer": peer, "untrained": untrained}[sys.argv[1]](Epoch(**json.loads(sys.argv[2])))
