"""An ordinary torchrun script that fine-tunes in two phases. Its loss falls and nothing raises, and it has a bug."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Linear(16, 32), nn.Linear(32, 2)

    def forward(self, x):
        return self.head(self.backbone(x).relu())


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    net = Classifier()
    net.backbone.requires_grad_(False)  # train the head first
    model = DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(1, 41):
        if step == 21:
            net.backbone.requires_grad_(True)  # then everything
        x = torch.randn(32, 16)
        loss = nn.functional.cross_entropy(model(x), (x.sum(1) > 0).long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
