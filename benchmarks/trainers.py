"""Hugging Face's Trainer and TRL's SFTTrainer, at their fastest: tokens made beforehand, fused AdamW, no recomputing,
no clipping, no logging and no files.

Arguments, of a race or of the command: "packed" or a way to sample padded batches, the model, the file of tokens, the
batch size per rank and the context. As a command, it prints the first step's loss.
"""

import json
import os
import resource
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.chats import held_out_loss
from benchmarks.turns import Turn, pin

RATE = 3e-4


def make_trainer(kind, folder, tokens, batch, context, steps):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_cache=False)
    tokenizer, records = transformers.AutoTokenizer.from_pretrained(folder), json.loads(Path(tokens).read_text())
    settings = {"per_device_train_batch_size": int(batch), "max_steps": steps, "learning_rate": RATE, "use_cpu": True}
    settings |= {"lr_scheduler_type": "constant", "max_grad_norm": 0, "optim": "adamw_torch_fused", "bf16": False}
    settings |= {"ddp_backend": "gloo", "ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False}
    settings |= {"logging_strategy": "no", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    settings |= {"output_dir": "trainer", "dataloader_pin_memory": False}
    if kind == "packed":
        import datasets
        import trl

        config = trl.SFTConfig(**settings, packing=True, max_length=int(context), gradient_checkpointing=False)
        dataset = datasets.Dataset.from_list(records)
        trainer = trl.SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    else:
        config = transformers.TrainingArguments(**settings, train_sampling_strategy=kind)
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)  # which pads to the batch's longest record
        trainer = transformers.Trainer(model, config, collator, records)
    trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    return trainer


def train(arguments, steps, after_step):
    """`after_step` gets the trainer, and this rank's trained tokens and loss."""
    trainer, last = make_trainer(*arguments, steps), []
    training_step = trainer.training_step

    def counting(model, inputs, *others):
        assert (
            isinstance(model, torch.nn.parallel.DistributedDataParallel) and not model.module.is_gradient_checkpointing
        )
        last[:] = (inputs["labels"][:, 1:] != -100).sum().item(), training_step(model, inputs, *others)
        return last[1]

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            after_step(trainer, *last)

    trainer.training_step = counting
    trainer.add_callback(AfterStep())
    trainer.train()


def report(trainer, tokens, loss):
    def note():
        peak, state = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, trainer.state
        last = state.global_step == state.max_steps
        return {"tokens": tokens, "peak": peak, "loss": held_out_loss(trainer.model) if last else None}

    turn(note)


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1:], 1, lambda _, __, loss: print(f"step 1 loss {loss.item()}", flush=True))
    else:
        pin(int(os.environ["RANK"]))
        turn = Turn()
        for arguments, _, blocks in turn.races():
            train(arguments, blocks, report)
