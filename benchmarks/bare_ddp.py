"""The default job as a bare DDP script: the same model, batch and 50 steps, with no checks and no files."""

import torch
import torch.distributed as dist
from torch import nn

if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(10, 128), nn.ReLU(), nn.Linear(128, 5)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for _ in range(50):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(torch.randn(8, 10)), torch.randn(8, 5)).backward()
        optimizer.step()
    dist.destroy_process_group()
