"""Writes a model of a published shape with random weights, its tokenizer, and text records of mixed length."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.gpu.work import SEED, Work
from hpcddp.workloads.llm import Llm

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "small": {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    | {"num_attention_heads": 4, "num_key_value_heads": 2},
    "1b": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    # Qwen3-30B-A3B with a quarter of its layers, which is 8B parameters.
    "experts": {"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 12, "head_dim": 128}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "norm_topk_prob": True}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
SHAPES["small-experts"] = SHAPES["small"] | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SPECIAL = ("<s>", "</s>", "<pad>")
_RECORDS, _HELD_OUT = 1200, 32


def write_tokenizer(folder, vocabulary_size):
    """Each word is one token, so that a record has as many tokens as it was meant to."""
    words = [*_SPECIAL, *(f"w{number}" for number in range(vocabulary_size - len(_SPECIAL)))]
    backend = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("bos_token", "eos_token", "pad_token"), _SPECIAL))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)


def write_records(path, count, vocabulary_size, context, seed):
    """Lengths are log-normal about a fifth of a row. Words follow Zipf's law, so there is something to learn."""
    generator = np.random.default_rng(seed)
    lengths = (generator.lognormal(0, 0.8, count) * context / 5).clip(4, context - 2).astype(int)
    shares = 1 / np.arange(1, vocabulary_size - len(_SPECIAL) + 1)
    words = generator.choice(len(shares), lengths.sum(), p=shares / shares.sum())
    texts = (" ".join(f"w{word}" for word in record) for record in np.split(words, lengths.cumsum()[:-1]))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def write_pairs(path, records):
    """The first halves of each three records become a prompt and its two answers."""
    texts = [
        json.loads(line)["text"].split()[: 1 + len(line.split()) // 2] for line in records.read_text().splitlines()
    ]
    triples = ([" ".join(words) for words in texts[start : start + 3]] for start in range(0, len(texts) - 2, 3))
    pairs = ({"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {other}"} for prompt, chosen, other in triples)
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def write_inputs(work):
    family = transformers.Qwen3MoeConfig if work.shape.endswith("experts") else transformers.LlamaConfig
    config = family(
        **SHAPES[work.shape], max_position_embeddings=131072, bos_token_id=0, eos_token_id=1, pad_token_id=2
    )
    torch.manual_seed(SEED)
    with torch.device(work.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(work.path("model"), max_shard_size="5GB")
    write_tokenizer(work.path("model"), config.vocab_size)
    write_records(work.path("records.jsonl"), _RECORDS, config.vocab_size, work.context, SEED)
    write_records(work.path("held-out.jsonl"), _HELD_OUT, config.vocab_size, work.context, SEED + 1)
    write_records(work.path("texts.jsonl"), 3 * _RECORDS, config.vocab_size, work.context - 4, SEED + 2)
    write_pairs(work.path("pairs.jsonl"), work.path("texts.jsonl"))
    # This fills hpcddp's cache of tokens, and gives the peer the same rows.
    llm = Llm(str(work.path("model")), str(work.path("records.jsonl")), holdout=0, context=work.context)
    rows = llm.dataset()
    tokens = [[tokens.tolist() for tokens, _ in rows.records(index)] for index in range(len(rows))]
    work.path("rows.json").write_text(json.dumps(tokens))  # last, since it marks the folder as complete


if __name__ == "__main__":
    write_inputs(Work.given())
