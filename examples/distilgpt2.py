"""Fine-tunes DistilGPT2 on the lines of a text file. Needs `pip install transformers`.

mpirun -n 2 python -m hpcddp --workload examples/distilgpt2.py:FineTune --data lines.txt --optimizer adamw --lr 5e-5
"""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_outputs import CausalLMOutput

NAME = "distilbert/distilgpt2"
PADDING = -100  # the target that cross_entropy ignores


@dataclass
class FineTune:
    data: str = field(metadata={"help": "a UTF-8 text file with a sample on each line"})
    max_length: int = field(default=64, metadata={"help": "tokens that each line is cut or padded to; up to 1024"})

    def prepare(self) -> None:
        snapshot_download(NAME, allow_patterns=["config.json", "generation_config.json", "model.safetensors"])
        AutoTokenizer.from_pretrained(NAME)

    def model(self) -> nn.Module:
        # Without dropout the result does not depend on how a batch is split, so --reference can check it.
        options = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}
        return AutoModelForCausalLM.from_pretrained(NAME, **options).train()

    def dataset(self) -> list[tuple[Tensor, Tensor]]:
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        lines = Path(self.data).read_text(encoding="utf-8-sig").splitlines()
        texts = [line + tokenizer.eos_token for line in lines if line.strip()]
        rows = tokenizer(texts, truncation=True, max_length=self.max_length + 1)["input_ids"]
        return [(torch.tensor(row[:-1]), torch.tensor(row[1:])) for row in rows]

    def collate(self, items: list[tuple[Tensor, Tensor]]) -> tuple[dict[str, Tensor], Tensor]:
        # One length for every batch, because XLA compiles again for each new shape.
        tokens = torch.zeros(len(items), self.max_length, dtype=torch.long)
        targets = torch.full_like(tokens, PADDING)
        for row, (given, following) in enumerate(items):
            tokens[row, : len(given)], targets[row, : len(given)] = given, following
        return {"input_ids": tokens, "attention_mask": (targets != PADDING).long()}, targets

    def loss(self, output: CausalLMOutput, target: Tensor) -> tuple[Tensor, Tensor]:
        total = nn.functional.cross_entropy(output.logits.flatten(0, 1), target.flatten(), reduction="sum")
        return total, (target != PADDING).sum()
