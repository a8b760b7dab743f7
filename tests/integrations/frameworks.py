"""Correct programs on other people's trainers. The first argument names which to run, and a second plants a mistake."""

import sys
import tempfile

import accelerate
import lightning
import peft
import torch
import torch.distributed as dist
import transformers
from accelerate.local_sgd import LocalSGD
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.faults.common import Net, rank, samples

MISTAKEN = len(sys.argv) > 2


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, _):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("held_out", F.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW((self.net.body if MISTAKEN else self).parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class TwoOptimizers(Regression):
    def training_step(self, batch, number):
        self.manual_backward(super().training_step(batch, number))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net.body.parameters()), torch.optim.SGD(self.net.head.parameters(), 0.01)]


def _fit(model, **settings):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **quiet, **settings)
    trainer.fit(model, DataLoader(samples(64), 4, shuffle=True), DataLoader(samples(32), 4))


def lightning_trainer():
    """Lightning, with validation and a scheduler"""
    _fit(Regression())


def lightning_accumulating():
    """Lightning, with accumulation, clipping and bf16"""
    _fit(Regression(), accumulate_grad_batches=2, gradient_clip_val=0.5, precision="bf16-mixed")


def lightning_manual():
    """Lightning, with two optimizers stepped by hand"""
    model = TwoOptimizers()
    model.automatic_optimization = False
    _fit(model)


def fabric():
    """Fabric, with dropout seeded by rank"""
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    net = nn.Sequential(nn.Dropout(0.1), Net())
    model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), 0.01))
    loader = fabric.setup_dataloaders(DataLoader(samples(64), 4, shuffle=True))
    torch.manual_seed(0 if MISTAKEN else rank())
    for x, y in (batch for _ in range(2) for batch in loader):
        optimizer.zero_grad()
        fabric.backward(F.mse_loss(model(x), y))
        optimizer.step()


def _prepared(**settings):
    accelerator, net = accelerate.Accelerator(cpu=True, **settings), Net()
    loader = DataLoader(samples(96), 4, shuffle=True)
    return accelerator, *accelerator.prepare(net, torch.optim.AdamW(net.parameters(), 0.01), loader)


def accelerate_accumulating():
    """Accelerate, with accumulation"""
    accelerator, model, optimizer, loader = _prepared(gradient_accumulation_steps=2)
    for x, y in (batch for _ in range(2) for batch in loader):
        with accelerator.accumulate(model):
            accelerator.backward(F.mse_loss(model(x), y))
            optimizer.step()
            if not MISTAKEN:
                optimizer.zero_grad()


def accelerate_local_sgd():
    """Accelerate's local SGD"""
    accelerator, model, optimizer, loader = _prepared()
    with LocalSGD(accelerator, model, local_sgd_steps=4) as local:
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(F.mse_loss(model(x), y))
            optimizer.step()
            local.step()


def _train_llama(adapt=lambda model: model, **settings):
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model = adapt(transformers.LlamaForCausalLM(config).to(torch.bfloat16 if MISTAKEN else torch.float32))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (48, 6))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            ddp_backend="gloo",
            per_device_train_batch_size=2,
            num_train_epochs=2,
            learning_rate=1e-5,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **settings,
        )
        transformers.Trainer(model, arguments, train_dataset=data).train()


def transformers_trainer():
    """Hugging Face's Trainer, with tied embeddings, accumulation and a warm-up"""
    _train_llama(gradient_accumulation_steps=2, warmup_steps=4)


def transformers_trainer_with_lora():
    """Hugging Face's Trainer, with LoRA"""
    _train_llama(lambda model: peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")))


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]]()
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
        if dist.is_initialized():
            dist.destroy_process_group()
