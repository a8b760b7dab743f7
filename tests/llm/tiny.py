"""Small models, tokenizers and records, made here, and what plain transformers makes of them."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch.utils.data import default_collate

SPECIAL = ["<s>", "</s>", "<|start|>", "<|end|>", "<|call|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
WORDS = "the quick brown fox jumps over a lazy dog, near the café 東京".split()
SIZES = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "initializer_range": 0.2,  # large enough for attention to matter
}


def sentence(number):
    return " ".join(WORDS[(number * step) % len(WORDS)] for step in range(1, 2 + number % 7))


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": role, "content": content} for role, content in zip(roles, contents)]}


RECORDS = [
    *({"text": sentence(number)} for number in range(8)),
    *({"prompt": sentence(number), "completion": " " + sentence(number + 1)} for number in range(8)),
    *(chat(sentence(number), sentence(number + 2)) for number in range(8)),
]


def make_tokenizer(template=TEMPLATE):
    """Byte-level BPE that puts <s> first."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(map(sentence, range(50)), trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save_model(folder, family="llama", template=TEMPLATE, **settings):
    """In bfloat16, as published models are."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return str(folder)


def write_lines(records, path="data.jsonl"):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def records_of(rows):
    """Each record's tokens, with its trained ones alone."""
    records = [record for index in range(len(rows)) for record in rows.records(index)]
    return [(tokens.tolist(), tokens[trained].tolist()) for tokens, trained in records]


def texts_of(workload):
    decode = workload.tokenizer.decode
    return [(decode(tokens), decode(trained)) for tokens, trained in records_of(workload.dataset())]


@torch.no_grad()
def mean_loss(workload, rows):
    inputs, target = default_collate(list(rows))
    total, count = workload.loss(workload.model().eval()(**inputs), target)
    return (total / count).item()


@torch.no_grad()
def plain_loss(model, rows):
    """Each record by itself, with no mask or padding, through transformers' own loss."""
    total = count = 0
    for tokens, trained in (record for index in range(len(rows)) for record in rows.records(index)):
        tokens, trained = torch.from_numpy(tokens)[None], torch.from_numpy(trained)[None]
        total += model(input_ids=tokens, labels=tokens.where(trained, -100)).loss.item() * trained.sum().item()
        count += trained.sum().item()
    return total / count
