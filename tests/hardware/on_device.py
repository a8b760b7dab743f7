"""Run on every rank: digests of device tensors, and a bit flipped in one replica. Rank 0 writes what was seen."""

import json
import sys
from pathlib import Path

import hpcddp


def flipped(tensor, byte, bit):
    import torch

    changed = tensor.detach().cpu().clone()
    changed.view(-1).view(torch.uint8)[byte] ^= 1 << bit
    return changed


def of_every_kind(device):
    import torch

    floats = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64)
    for dtype in (*floats, torch.int64, torch.uint8, torch.bool):
        for size in (0, 1, 4096, 65_537, 1_000_003):
            values = (100 * torch.randn(size, device=device)).to(dtype)
            yield from (values, values[1:], values[::2])
            for bad in (torch.nan, -torch.inf) if size and dtype in floats else ():
                yield torch.cat([values, values.new_tensor([bad])])
    yield torch.eye(5, device=device).to_sparse()


def digests(device):
    """Changes that a digest missed, and sizes at which the device's fingerprint is not the CPU's."""
    import torch

    from hpcddp.tensors.digests import digests_of
    from hpcddp.tensors.fingerprint import fingerprint, fingerprints

    missed, unlike = [], []
    for dtype in (torch.float32, torch.bfloat16):
        for size in (3, 4096, 4099, 3_000_001):
            values = torch.rand(size, generator=torch.Generator().manual_seed(size)).add(1).to(dtype)
            values[0], values[-1] = 3, 5
            swapped = values.clone()
            swapped[0], swapped[-1] = 5, 3
            last = values.nbytes - 1
            others = [flipped(values, 0, 0), flipped(values, last, 7), flipped(values, last // 2, 3), swapped]
            others.append(flipped(flipped(values, values.element_size() - 1, 7), last, 7))  # two signs
            first, same, *rest = digests_of([each.to(device) for each in (values, values.clone(), *others)])
            missed += [f"{dtype} {size}: change {index}" for index, each in enumerate(rest) if each == first]
            if first != same:
                unlike.append(f"{dtype} {size}")
    if device.type == "cuda":  # Neuron's tensors are digested on the host
        samples = list(of_every_kind(device))
        for tensor, (number, not_finite) in zip(samples, fingerprints(samples)):
            scanned = tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
            wanted = fingerprint(tensor.cpu()).item(), scanned and not tensor.to_dense().isfinite().all().item()
            if (number, bool(not_finite)) != wanted:
                unlike.append(f"{tensor.dtype} {tuple(tensor.shape)}")
    return {"missed": missed, "unlike": unlike}


def blamed_for_a_flip(world):
    import torch

    from tests import oracle, workloads

    workload = workloads.Odd()
    engine = hpcddp.parallelize(world, workload.model, loss=workload.loss, optimizer=oracle.sgd())
    engine.forward_backward(*workload.dataset()[torch.arange(4) + world.rank % 97])
    engine.step()
    hpcddp.check_parity(world, engine.model, engine.optimizer)
    weight = engine.model[3].weight
    values = flipped(weight, 0, 0) if world.rank == world.size - 1 else weight.detach().cpu()
    with torch.no_grad():
        weight.copy_(values.to(world.device))
    try:
        hpcddp.check_parity(world, engine.model, engine.optimizer)
    except hpcddp.ParityError as error:
        return [{"ranks": each.ranks, "tensors": each.tensors} for each in error.findings]
    return []


if __name__ == "__main__":
    with hpcddp.init(backend=sys.argv[1]) as world:
        seen = {"digests": world.job.channel.gather(digests(world.device)), "flip": blamed_for_a_flip(world)}
        if world.rank == 0:
            Path(sys.argv[2]).write_text(json.dumps(seen, indent=2))
