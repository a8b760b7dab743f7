"""What the engine may ask of a backend. The defaults suit any device with eager execution."""

import os
import resource
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from hpcddp.backends.attention import AttentionKernel
from hpcddp.backends.choice import BackendChoice
from hpcddp.backends.group import Group
from hpcddp.launch.job import Job
from hpcddp.mesh import Mesh
from hpcddp.tensors.nested import to_device
from hpcddp.tensors.precision import Precision

# Waiting is the stall watchdog's business: it works on every backend, and knows who is being waited for.
GROUP_TIMEOUT = timedelta(days=20)


class Backend:
    device: torch.device
    transport: str
    lazy = False  # work is recorded and runs at the end of the step, so shapes are fixed and reads must wait
    overlaps_reduction = True  # DistributedDataParallel can hide the reduction behind backward
    has_values = True  # a plan's has shapes alone, so nothing can be tried or compared on it
    has_dtensor = True  # and so FSDP2
    shards_optimizer_by_rows = False  # ZeRO must give every rank the same shapes, not whole tensors of its own

    def __init__(self, job: Job, choice: BackendChoice) -> None:
        self.job, self.choice, self.name = job, choice, choice.name
        self._made_group = False
        self._groups: dict[object, Group] = {}

    def __deepcopy__(self, memo: object) -> "Backend":
        return self  # a copy of a model stays on its device

    def open(self, transport: str, deterministic: bool) -> None:
        """Open the device and the default process group."""
        raise NotImplementedError

    def _join(self, name: str) -> None:
        """Make the default process group, unless a launcher such as Ray has."""
        if not dist.is_initialized():
            job = self.job
            dist.init_process_group(
                name, store=job.new_store(), rank=job.rank, world_size=job.size, timeout=GROUP_TIMEOUT
            )
            self._made_group = True
        self.transport = str(dist.get_backend())

    def close(self) -> None:
        if self._made_group and dist.is_initialized():
            dist.destroy_process_group()

    @property
    def on_host(self) -> bool:
        """Whether reading a value is free."""
        return self.device.type == "cpu"

    @property
    def any_shape(self) -> bool:
        """Whether a tensor of a new shape costs nothing. Other devices compile a program for each."""
        return self.device.type in ("cpu", "cuda")

    def attention_kernels(self) -> list[AttentionKernel]:
        """The best first. One is used only once `choose_kernel` has tried it."""
        return []

    def to_device(self, batch: Any) -> Any:
        """A batch with its tensors on this rank's device."""
        return batch if self.on_host else to_device(batch, self.device)

    def has_bf16(self) -> bool:
        """Whether the device is an accelerator that computes in bfloat16."""
        return self.choice.on_neuron

    def has_fp8(self) -> bool:
        """Whether the device has kernels for products of 8-bit matrices."""
        return False

    def epsilon(self, precision: str) -> float:
        """The relative spacing of the coarsest arithmetic that a step may use on fp32 weights."""
        return torch.finfo(Precision.named(precision).compute).eps

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Random layers draw from `seed` in this block, and the caller's own random stream is left as it was."""
        before = torch.default_generator.get_state()
        self.reseed(seed)
        try:
            yield
        finally:
            torch.default_generator.set_state(before)

    def reseed(self, seed: int) -> None:
        """Seed the generators of this rank's device and of the host."""
        self._seed_device(seed)
        torch.default_generator.manual_seed(seed)

    def _seed_device(self, seed: int) -> None:
        pass

    def rng_state(self) -> Tensor | None:
        return None

    def set_rng_state(self, state: Tensor) -> None:
        pass

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function)

    def recompute(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function`, keeping only its inputs for backward."""
        from torch.utils.checkpoint import checkpoint

        return checkpoint(function, *args, use_reentrant=False, **kwargs)

    def hide_origin(self, tensors: Sequence[Tensor]) -> None:
        """Keep a compiler from seeing that work on these tensors has been done before, and saving those results."""

    def group(self, mesh: Mesh, *axes: str) -> Group:
        """The ranks that differ from this one only along these axes. Every rank must call it."""
        if mesh.count(*axes) == 1:
            return Group(mesh.ranks(), mesh.rank, None)
        return self.group_among(mesh.partition(*axes))

    def group_among(self, partition: Sequence[Sequence[int]]) -> Group:
        """This rank's group among disjoint ones, or itself alone if it is in none. Every rank must call it."""
        key = tuple(partition)
        if key not in self._groups:
            own = next((ranks for ranks in partition if self.job.rank in ranks), [self.job.rank])
            self._groups[key] = self._make_group(partition, own)
        return self._groups[key]

    def groups(self) -> list[Group]:
        """All that have been made."""
        return list(self._groups.values())

    def _make_group(self, partition: Sequence[Sequence[int]], own: Sequence[int]) -> Group:
        return Group(own, self.job.rank, self._process_group(partition, own))

    def _process_group(self, partition: Sequence[Sequence[int]], own: Sequence[int]) -> Any:
        if len(own) == self.job.size:
            return dist.group.WORLD
        # Every rank makes every group, in one order, which is also how Neuron learns the partition.
        made = {ranks[0]: dist.new_group(list(ranks), timeout=GROUP_TIMEOUT) for ranks in partition}
        return made.get(own[0])

    def all_reduce(self, tensors: Sequence[Tensor], op: str = "sum") -> None:
        """In place, over all ranks."""
        self.group_among([range(self.job.size)]).all_reduce(tensors, op)

    def prepare_model(self, model: nn.Module) -> None:
        """Work around what this backend's kernels get wrong."""

    def check_model_state(self, model: nn.Module) -> None:
        """Warn of state that this backend's kernels have failed to update."""

    def tune_allocator(self, low_memory: bool) -> None:
        """`sparing` says that the model is split to save memory, which then counts for more than speed."""

    def end_step(self) -> None:
        """Start the work that has been recorded. After it, values may be read."""

    def synchronize(self) -> None:
        """Wait until the device is idle."""

    def peak_memory(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def capacity(self) -> int:
        """Bytes of device memory for this rank."""
        return host_memory() // self.job.topology.machine_ranks


def host_memory() -> int:
    """Bytes that this node's ranks may use together."""
    limits = [psutil.virtual_memory().total]
    try:
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no such group, or "max"
        pass
    if int(os.environ.get("SLURM_MEM_PER_NODE") or 0):
        limits.append(int(os.environ["SLURM_MEM_PER_NODE"]) << 20)
    return min(limits)
