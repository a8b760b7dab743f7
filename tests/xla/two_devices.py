"""Each strategy on two XLA devices, with real collectives, against plain PyTorch."""

import copy
import json
import os
from types import SimpleNamespace

import numpy as np
import torch

import hpcddp
from hpcddp.backends.xla import XlaBackend
from hpcddp.checks.engine_subject import EngineSubject
from hpcddp.checks.reduction.check import ReductionCheck
from hpcddp.data.order import samples_at
from hpcddp.tensors.nested import take_rows
from hpcddp.tensors.transfer import gather_whole
from tests import oracle, workloads
from tests.xla import devices, models

SIZE, STEPS, BATCH, CLIP = 2, 5, 8, 0.02
CASES = [(strategy, workload) for strategy in ("ddp", "zero1", "fsdp") for workload in (workloads.Odd, models.Masked)]


def train(world, strategy, workload, start):
    model = copy.deepcopy(start)
    if world.rank:  # only rank 0's weights count
        for parameter in model.parameters():
            parameter.detach().zero_()
    engine = hpcddp.parallelize(
        world, model, loss=workload.loss, optimizer=oracle.sgd(0.1), strategy=strategy, microbatches=2, clip_norm=CLIP
    )
    backend, channel, parameters = world.backend, world.job.channel, engine.parallel.parameters
    seen = {"findings": []}
    subject = EngineSubject(engine, audit=strategy != "fsdp")
    audit = ReductionCheck(subject, SimpleNamespace(ignore=()))

    def end_step():
        gradients = [parameter.grad for parameter in parameters.values()]
        outputs = [*parameters.values(), *gradients, *[engine.update.norm, engine.batch.totals] * engine.batch.reduced]
        seen["collectives"] += devices.collectives([tensor for tensor in outputs if tensor is not None])
        XlaBackend.end_step(backend)

    dataset, collate = workload.dataset(), getattr(workload, "collate", torch.utils.data.default_collate)
    backend.end_step = end_step
    for step in range(STEPS):
        indices = samples_at(np.arange(step * BATCH, (step + 1) * BATCH), 1234, len(dataset))
        compiled, seen["collectives"] = devices.count("CompileTime"), []
        subject.begin_step(checked=True)
        engine.forward_backward(*collate([dataset[int(index)] for index in indices.reshape(SIZE, -1)[world.rank]]))
        engine.step()
        audit.on_gradients(step + 1)
        outcome = audit.after_step(step + 1)
        seen["audited"] = outcome.tensors
        seen["findings"] += map(str, outcome.findings)
    del backend.end_step
    executed = devices.count("ExecuteTime")
    whole = gather_whole(world.job, engine.tensors(), ("weights", "grads", "optimizer"))
    channel.barrier()
    seen["late_compilations"] = devices.count("CompileTime") - compiled
    seen["graphs_to_read"] = devices.count("ExecuteTime") - executed
    channel.barrier()
    # Rank 0 gets two batches, the second short, and rank 1 gets one.
    held_out = collate([workload.eval_dataset()[index] for index in range(11)])
    batches = [take_rows(held_out, 11, slice(at, at + 4)) for at in (0, 4, 8)][world.rank :: SIZE]
    seen |= {"loss": engine.loss(), "norm": engine.grad_norm(), "evaluation": engine.evaluate(batches)}
    replicas = channel.allgather([parameter.detach().cpu().numpy().tobytes() for parameter in parameters.values()])
    seen["replicas_agree"] = len(set(map(tuple, replicas))) == 1
    return seen, whole, held_out


def judge(workload, seen, whole, held_out):
    model, history = oracle.train(workload, STEPS, BATCH, oracle.sgd(0.1), clip=(CLIP,))
    named = dict(model.named_parameters())
    inputs, target = held_out
    loss = workload.loss(model(**inputs) if isinstance(inputs, dict) else model(inputs), target)
    return seen | {
        "weights_gap": max((whole[f"weights/{name}"] - each).abs().max().item() for name, each in named.items()),
        "grads_gap": max((whole[f"grads/{name}"] - each.grad).abs().max().item() for name, each in named.items()),
        "expected": [*history[-1], (loss[0] / loss[1] if isinstance(loss, tuple) else loss).item()],
        "shapes": [list(each.shape) for each in named.values()],
    }


def train_all(world, starts):
    outcomes = {}
    for strategy, workload in CASES:
        # One workload also takes the path that Neuron's bucket size selects.
        os.environ["ALLREDUCE_GRADIENTS_BUCKET_SIZE_MB"] = "50" if workload is models.Masked else "0"
        outcomes[strategy, workload] = train(world, strategy, workload(), starts[workload])
        world.job.channel.barrier()
    return outcomes


if __name__ == "__main__":
    starts = {}
    for _, workload in CASES:
        torch.manual_seed(1234)
        starts[workload] = workload().model()
    outcomes = devices.run(lambda world: train_all(world, starts))
    verdicts = {
        f"{strategy} {workload.__name__}": judge(workload(), *outcome)
        for (strategy, workload), outcome in outcomes.items()
    }
    print("seen", json.dumps(verdicts))
