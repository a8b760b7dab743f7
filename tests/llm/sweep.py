"""Every causal model of transformers that ships a tensor plan, made tiny, against one plain process.

mpirun -n 2 python -m tests.llm.sweep [FAMILY ...] prints what docs/strategies.md sums up.
"""

import sys
import warnings
from collections import defaultdict

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hpcddp
from tests.llm import families

STEPS, MOST_PARAMETERS = 2, 3_000_000
LAYOUTS = [{"tensor_parallel": 2}, {"tensor_parallel": 2, "sequence_parallel": True}, {"stages": 2}]
SMALL = {"moe_intermediate_size": 16, "num_local_experts": 4, "num_experts": 4, "n_routed_experts": 4}
SMALL |= {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 16, "n_group": 1, "topk_group": 1}
SMALL |= {"vocab_size_per_layer_input": families.VOCABULARY, "hidden_size_per_layer_input": 8}
SMALL |= dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank"], 8)
SMALL |= {"n_shared_experts": 1, "rotary_dim": 4, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4}


def with_plans():
    configs = transformers.CONFIG_MAPPING
    return [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name in configs and configs[name].base_model_tp_plan]


def tiny_model(family):
    """A builder and the plain result, or None if these sizes make no model of that family that trains."""
    config = transformers.CONFIG_MAPPING[family]
    small = {name: value for name, value in SMALL.items() if hasattr(config, name)}
    small |= {name: 0.0 for name in dir(config) if "drop" in name and isinstance(getattr(config, name), float)}
    for settings in (small, small | {"num_key_value_heads": 4}):
        build = families.builder(family, **settings)
        try:
            with torch.device("meta"):
                if sum(parameter.numel() for parameter in build().parameters()) > MOST_PARAMETERS:
                    continue
            build = without_sampling(build)
            return build, families.train_plainly(build, STEPS)
        except Exception:  # any at all: this is transformers alone, with sizes that it may not like
            continue
    return None


def without_sampling(build):
    """A router that samples in training mode, as PhiMoE's does, draws other numbers under hpcddp."""
    model, before = build(), torch.get_rng_state()
    model(input_ids=families.batch(0)[0])
    return build if torch.equal(before, torch.get_rng_state()) else lambda: build().eval()


def outcome(world, build, plain, layout):
    def train():
        return families.train(families.split(world, build, **layout), STEPS)

    try:
        weights, history = world.job.channel.together(train)
    except hpcddp.UsageError as refusal:
        print(refusal, file=sys.stderr) if world.rank == 0 else None
        return "refused"
    close = torch.allclose(torch.tensor(history), torch.tensor(plain[1]), rtol=1e-4)
    right = world.job.channel.on_root(lambda: close and families.largest_gap(weights, plain[0]) < 1e-5)
    return "matches" if right else "WRONG"


def sweep(names):
    table = defaultdict(list)
    with hpcddp.init(backend="cpu") as world:
        for family in names:
            made = tiny_model(family)
            row = tuple(outcome(world, *made, layout) for layout in LAYOUTS) if made else ("not built",) * len(LAYOUTS)
            table[row].append(family)
            if world.rank == 0:
                print(family, *row, file=sys.stderr, flush=True)
        for row, members in sorted(table.items()) if world.rank == 0 else ():
            print("|", " | ".join(row), "|", ", ".join(members), "|")
    return int(any("WRONG" in row for row in table))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    sys.exit(sweep(sys.argv[1:] or with_plans()))
