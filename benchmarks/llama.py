"""A Llama or a mixture of experts whose weights outweigh its activations, and each rank's memory in training."""

import ctypes
import gc
import json
import resource
import sys

import numpy as np
import psutil

from hpcddp.cli import main
from hpcddp.config.options import Options
from hpcddp.world import join_job

HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8}
SIZES = {
    "tiny": {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
    "150M": {"vocab_size": 16000, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 10},
}
LONG = {"vocab_size": 16000, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 6}
EXPERTS = {
    "tiny": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "150M": {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "num_hidden_layers": 4},
}


def write(folder, mixture=False, sizes=SIZES):
    """Random models in bfloat16, as published ones are, and tokens. Gives `train`'s options for each model."""
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(256, size=4096, dtype=np.uint16))
    for name in sizes:
        family, experts = ("qwen3_moe", EXPERTS[name]) if mixture else ("llama", {})
        config = transformers.AutoConfig.for_model(family, **SIZES[name] | HEADS | experts)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)
    options = "--workload llm --data tokens.npy --context 64 --global-batch-size 2 --optimizer adamw --steps 3"
    return [[*options.split(), "--base-model", name] for name in sizes]


def write_long(folder, context):
    """A Llama whose activations outweigh its weights. Gives `train`'s options, which take a row at each step."""
    import transformers

    transformers.LlamaConfig(**LONG, num_attention_heads=4, max_position_embeddings=context).save_pretrained(
        folder / "long"
    )
    np.save(folder / "rows.npy", np.random.default_rng(0).integers(256, size=4 * context, dtype=np.uint16))
    return "--workload llm --base-model long --from-scratch --data rows.npy --global-batch-size 1 --steps 2".split()


def peak_above_idle(warm_up, options):
    """Idle is a rank that has trained the tiny model, and so has loaded all the code that it needs."""
    assert main(["--backend", "cpu", "--out", "run/tiny", *warm_up]) == 0
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    idle = psutil.Process().memory_info().rss
    assert main(["--backend", "cpu", "--out", "run/measured", *options]) == 0
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle


if __name__ == "__main__":
    peak = peak_above_idle(*json.loads(sys.argv[1]))
    job = join_job(Options())
    peaks = job.channel.gather(peak)
    if job.rank == 0:
        print("RESULT", json.dumps(peaks))
