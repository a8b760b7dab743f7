import torch
from torch import nn

import hpcddp


def build():
    return nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 1))


with hpcddp.init() as world:
    engine = hpcddp.parallelize(
        world,
        build,
        strategy="zero1",
        loss=nn.functional.mse_loss,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
    )
    hpcddp.resume(engine, "checkpoints")
    hpcddp.watch(world, engine, every=10)
    for step in range(engine.steps + 1, 101):
        batch = torch.randn(64, 10, generator=torch.Generator().manual_seed(step))
        inputs = batch[engine.data_rank :: engine.data_size]
        engine.forward_backward(inputs, inputs.sum(1, keepdim=True))
        engine.step()
        if step % 50 == 0:
            hpcddp.save_checkpoint(engine, "checkpoints")
            if world.rank == 0:
                print(f"step {step}: loss {engine.loss():.4f}")
