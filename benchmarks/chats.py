"""The language models and the chat records that hpcddp and its peers train on."""

import json
import os
import random
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch

from tests.launching import ROOT

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@cache
def words():
    return [word for path in sorted(ROOT.glob("docs/*.md")) for word in path.read_text().split() if word.isalpha()]


def published():
    """SmolLM2-135M's folder."""
    from huggingface_hub import snapshot_download

    patterns = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": ["*/*"]}
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **patterns)


def miniature(scratch, layers=8):
    """A Llama of 8M parameters, of which the tied head has a quarter. In SmolLM2-135M it has a fifth."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    settings = {
        "special_tokens": ["<|im_start|>", "<|im_end|>"],
        "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
    }
    backend.train_from_iterator(
        [" ".join(words())], trainers.BpeTrainer(vocab_size=8192, show_progress=False, **settings)
    )
    special = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(scratch / "model")
    sizes = {"vocab_size": 8192, "hidden_size": 256, "intermediate_size": 688, "max_position_embeddings": 8192}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=layers, tie_word_embeddings=True)
    transformers.utils.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(scratch / "model")
    return scratch / "model"


def conversation(lengths, generator=None):
    """Turns of so many words, the user's first."""
    starts = [(generator or random.Random(0)).randrange(len(words()) - length) for length in lengths]
    texts = [" ".join(words()[start : start + length]) for start, length in zip(starts, lengths)]
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def write(path, count, seed=0, longest=700):
    """One or two exchanges, of log-normal lengths: about 230 words on average, two thirds of them the assistant's."""
    generator = random.Random(seed)
    with path.open("w") as file:
        for _ in range(count):
            lengths = [generator.lognormvariate(0, 0.8) * usual for usual in (40, 85) * generator.choice((1, 1, 2))]
            lengths = [1 + int(length * min(1, longest / sum(lengths))) for length in lengths]
            file.write(json.dumps({"messages": conversation(lengths, generator)}) + "\n")
    return path


def write_texts(path, count, seed=0):
    """The same words as plain texts, of which every token is trained."""
    chats = map(json.loads, write(path, count, seed).read_text().splitlines())
    texts = [" ".join(message["content"] for message in chat["messages"]) for chat in chats]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_pairs(path, count, seed=0, longest=600):
    """Chats as `write` makes them, each with a second last answer of a length of its own."""
    generator = random.Random(seed)
    with path.open("w") as file:
        for _ in range(count):
            usual = [*(40, 85) * generator.choice((1, 1, 2)), 85]
            lengths = [generator.lognormvariate(0, 0.8) * each for each in usual]
            lengths = [1 + int(length * min(1, longest / sum(lengths))) for length in lengths]
            *prompt, chosen, rejected = conversation(lengths, generator)
            pair = {"prompt": prompt, "chosen": [chosen], "rejected": [rejected | {"role": "assistant"}]}
            file.write(json.dumps(pair) + "\n")
    return path


def tokenize(model, data, context, cache_folder, pack=True):
    """Fills hpcddp's cache, and gives the peers a file with the same tokens and the same trained ones."""
    from hpcddp.workloads.llm import Llm

    with patch.dict(os.environ, HPCDDP_CACHE=str(cache_folder)):
        store = Llm(str(model), str(data), holdout=0, context=context, pack=pack).rows[0].store
    records = []
    for tokens, trained in (store[number] for number in range(len(store))):
        labels = [token if wanted else -100 for token, wanted in zip(tokens.tolist(), trained)]
        records.append({"input_ids": tokens.tolist(), "labels": labels})
    data.with_suffix(".tokens").write_text(json.dumps(records))
    return data.with_suffix(".tokens")


@torch.no_grad()
def held_out_loss(model, path=None):
    """By transformers' own loss, a record at a time, whoever has trained the model."""
    total = count = 0
    for record in json.loads(Path(path or os.environ["BENCHMARK_HELD_OUT"]).read_text()):
        trained = sum(label != -100 for label in record["labels"][1:])
        total += trained * model(**{key: torch.tensor([values]) for key, values in record.items()}).loss.item()
        count += trained
    return total / count
