"""Runs TRL's SFTTrainer on the work, under the clock. The second argument names its attention.

It gets Liger's kernels, fused AdamW, ready tokens in rows of one shape, and no logging or files. As is usual, it trains
fp32 weights with bf16 products, or fp32 adapters on bf16 weights, whose experts transformers computes by grouped
products.
"""

import itertools
import sys

import datasets
import peft
import torch
import transformers
import trl

from benchmarks.gpu.work import LEARNING_RATE, SEED, Clock, Work


def make_trainer(work, attention):
    on_gpu = work.device == "cuda"  # Liger's kernels are Triton's, and run nowhere else
    dtype = torch.bfloat16 if work.lora_rank else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(
        work.path("model"), dtype=dtype, device_map=work.device, attn_implementation=attention, use_cache=False
    )
    # hpcddp's rows in hpcddp's order, in the form that TRL's own packing gives, so the losses can be compared.
    rows = [row for batch in work.batches() for row in batch]
    columns = {"input_ids": [list(itertools.chain(*row)) for row in rows]}
    columns["seq_lengths"] = [list(map(len, row)) for row in rows]
    flash = "flash" in attention
    config = trl.SFTConfig(
        output_dir="peer",
        per_device_train_batch_size=work.rows,
        max_steps=work.steps,
        train_sampling_strategy="sequential",
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=None,
        padding_free=flash,
        pad_to_multiple_of=None if flash else work.context,
        seed=SEED,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        max_grad_norm=1.0,
        bf16=True,
        use_cpu=not on_gpu,
        use_liger_kernel=on_gpu,
        gradient_checkpointing=work.recompute,
        logging_strategy="no",
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = None
    if work.lora_rank:
        targets = {"target_modules": "all-linear"}
        if work.shape.endswith("experts"):  # all-linear would add the routers, and double one rank
            targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
            targets["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        lora = peft.LoraConfig(r=work.lora_rank, lora_alpha=2 * work.lora_rank, **targets)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.path("model"))
    dataset = datasets.Dataset.from_dict(columns)
    return trl.SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)


def train(work, attention):
    trainer, clock, latest = make_trainer(work, attention), Clock(work), {}

    def keep_result(owner, name):
        method = getattr(owner, name)

        def keeping(*args, **kwargs):
            latest[name] = method(*args, **kwargs)
            return latest[name]

        setattr(owner, name, keeping)

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            clock.after_step(state.global_step, latest["training_step"].item, latest["clip_grad_norm_"].item)

    keep_result(trainer, "training_step")
    keep_result(trainer.accelerator, "clip_grad_norm_")
    trainer.add_callback(AfterStep())
    trainer.train()


if __name__ == "__main__":
    train(Work.given(), sys.argv[2])
