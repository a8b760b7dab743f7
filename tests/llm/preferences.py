"""Pairs, and a plain one-process loop over them that shares no code with hpcddp."""

import copy

import torch
import transformers

from tests.llm.tiny import chat, sentence

TEXT_PAIRS = [
    {
        "prompt": sentence(n) + " " + sentence(n + 5),
        "chosen": " " + sentence(n + 1),
        "rejected": " a " + sentence(n + 3),
    }
    for n in range(1, 7)
]
CHAT_PAIRS = [
    {
        "prompt": chat(sentence(n), sentence(n + 1), sentence(n + 4))["messages"][: 1 + 2 * (n % 2)],
        "chosen": [{"role": "assistant", "content": sentence(n + 2)}],
        "rejected": [{"role": "assistant", "content": "dog " + sentence(n + 3)}],
    }
    for n in range(1, 7)
]
PAIRS = TEXT_PAIRS + CHAT_PAIRS
STEPS, LR, CLIP = 4, 0.02, 1.0
OPTIONS = f"--optimizer sgd --momentum 0.9 --lr {LR} --clip-norm {CLIP} --schedule constant --backend cpu".split()


def tokens_of(tokenizer, pair):
    """The prompt's length, and both sides' tokens."""
    sides = [pair["prompt"] + pair[side] for side in ("chosen", "rejected")]
    if isinstance(pair["prompt"], str):
        return len(tokenizer(pair["prompt"]).input_ids), [tokenizer(side + "</s>").input_ids for side in sides]
    prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True).input_ids
    return len(prompt), [tokenizer.apply_chat_template(side).input_ids for side in sides]


def log_probs(model, start, tokens):
    tokens = torch.tensor(tokens)
    logits = model(input_ids=tokens[None]).logits[0, start - 1 : -1]
    return logits.log_softmax(1).gather(1, tokens[start:, None])


def dpo(model, first, start, sides):
    chosen, rejected = (log_probs(model, start, side).sum() - log_probs(first, start, side).sum() for side in sides)
    return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected))


def simpo(model, first, start, sides):
    chosen, rejected = (log_probs(model, start, side).mean() for side in sides)
    return -torch.nn.functional.logsigmoid(2 * (chosen - rejected) - 1)


def train_plainly(folder, loss=dpo, pairs=PAIRS, steps=STEPS):
    """Each step has all pairs. Gives the model and the losses."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    first, losses = copy.deepcopy(model).requires_grad_(False), []
    optimizer = torch.optim.SGD(model.parameters(), LR, 0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        mean = torch.stack([loss(model, first, *tokens_of(tokenizer, pair)) for pair in pairs]).mean()
        mean.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        losses.append(mean.item())
    return model, losses


def gap(weights, model):
    return max((weights[name] - each).abs().max().item() for name, each in model.named_parameters())
