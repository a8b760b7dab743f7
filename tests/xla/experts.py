"""Mixtures of experts under `llm`'s own forward pass on four XLA devices, against plain transformers by record."""

import copy
import json

import numpy as np
import torch
from torch.utils.data import default_collate
from torch_xla.debug import metrics

from hpcddp.config.settings import EngineConfig
from hpcddp.data.order import samples_at
from hpcddp.engine.parallelize import build_engine
from hpcddp.tensors.transfer import gather_whole
from hpcddp.workloads.llm import Llm
from tests.llm import families
from tests.llm.routed import save_mixture, train_by_record
from tests.llm.tiny import RECORDS, write_lines
from tests.xla import devices

STEPS, BATCH = 4, 4
LAYOUTS = {
    "mixtral": {"tensor_parallel": 2, "microbatches": 2},
    "qwen3_moe": {"tensor_parallel": 4, "sequence_parallel": True, "activation_checkpointing": True},
}


def train(world, llm, model, layout):
    world.job.channel.on_root(lambda: len(llm.dataset()))  # its trial's backward pass must not precede the devices
    config = EngineConfig(strategy="zero1", clip_norm=1.0, **layout)
    settings = {"loss": llm.loss, "optimizer": families.optimizer, "forward_pass": llm.hpcddp_forward_pass}
    engine = build_engine(world, copy.deepcopy(model), config, **settings)
    rows, channel, losses, compilations = llm.dataset(), world.job.channel, [], []
    for step in range(STEPS):
        indices = samples_at(np.arange(step * BATCH, (step + 1) * BATCH), 1234, len(rows))
        own = indices.reshape(engine.data_size, -1)[engine.data_rank]
        engine.forward_backward(*default_collate([rows[int(index)] for index in own]))
        engine.step()
        losses.append(engine.loss())
        channel.barrier()
        compilations.append(devices.count("CompileTime"))
        channel.barrier()
    weights = gather_whole(world.job, engine.tensors("weights"), ("weights",))
    kernel = engine.parallel.forward_pass.kernels.experts
    return weights, {"losses": losses, "compilations": compilations, "kernel": kernel}


if __name__ == "__main__":
    data = write_lines(RECORDS)
    workloads = {name: Llm(save_mixture(name, name), data, context=64, holdout=0) for name in LAYOUTS}
    models = {name: llm.model() for name, llm in workloads.items()}
    outcomes = devices.run(
        lambda world: {name: train(world, workloads[name], models[name], layout) for name, layout in LAYOUTS.items()}
    )
    unwanted = [name for name in metrics.counter_names() if "aten::" in name or name.endswith(("sort", "topk"))]
    seen = {"unwanted": unwanted}
    for name, (weights, found) in outcomes.items():
        plain = train_by_record(models[name], workloads[name].dataset(), STEPS, BATCH)
        expected = {f"weights/{key}": weight for key, weight in models[name].named_parameters()}
        with torch.no_grad():
            seen[name] = found | {"plain": [loss for loss, _ in plain], "gap": families.largest_gap(weights, expected)}
    print("seen", json.dumps(seen))
