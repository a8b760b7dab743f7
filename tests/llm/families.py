"""Tiny Hugging Face models, trained by hpcddp and by plain transformers in one process."""

import torch
import transformers
from torch.nn import functional as F

import hpcddp
from hpcddp.tensors.transfer import gather_whole
from tests.llm.tiny import SIZES

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 3},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 5, "num_key_value_heads": 1},
    "gemma2": {"sliding_window": 5, "final_logit_softcapping": 3.0},
    "phi3": {},
    "olmo2": {},
}
VOCABULARY, STEPS, CLIP = 101, 5, 0.5  # no degree divides the vocabulary


def builder(family, lora=None, **settings):
    def build():
        torch.manual_seed(0)
        sizes = SIZES | {"vocab_size": VOCABULARY, "use_cache": False} | FAMILIES.get(family, {}) | settings
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # they start at zero, where adding one twice would not show
                torch.nn.init.normal_(parameter, std=0.1)
        if lora is not None:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **lora))
        return model.train()

    return build


def batch(step, rows=4):
    tokens = torch.randint(VOCABULARY, (rows, 9), generator=torch.Generator().manual_seed(step))
    tokens[0, 2] = 3
    return tokens[:, :-1], tokens[:, 1:].masked_fill(tokens[:, 1:] % 5 == 0, -100)


def loss(output, target):
    return F.cross_entropy(output.logits.flatten(0, 1).float(), target.flatten(), reduction="sum"), (target >= 0).sum()


def optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train_plainly(build, steps=STEPS):
    """The weights, and each step's loss and gradient norm."""
    model, history = build(), []
    sgd = optimizer(model)
    for step in range(steps):
        inputs, target = batch(step)
        total, count = loss(model(input_ids=inputs), target)
        sgd.zero_grad()
        (total / count).backward()
        history += [(total / count).item(), torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()]
        sgd.step()
    return dict(model.named_parameters()), history


def split(world, build, **layout):
    return hpcddp.parallelize(world, build, loss=loss, optimizer=optimizer, clip_norm=CLIP, **layout)


def train(engine, steps=STEPS):
    """As `train_plainly` gives them, with the weights on rank 0."""
    history = []
    for step in range(engine.steps, steps):
        inputs, target = (part.chunk(engine.data_size)[engine.data_rank] for part in batch(step))
        engine.forward_backward({"input_ids": inputs}, target)
        engine.step()
        history += [engine.loss(), engine.grad_norm()]
    whole = gather_whole(engine.parallel.job, engine.tensors("weights"), ("weights",))
    return {key.removeprefix("weights/"): tensor for key, tensor in whole.items()}, history


def largest_gap(weights, expected):
    assert weights.keys() == expected.keys()
    return max((weights[name] - expected[name]).abs().max().item() for name in expected)
