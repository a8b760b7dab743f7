"""A rank of the planned machine that needs no device and no peers, so that training's own code can be rehearsed."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hpcddp.backends.attention import AttentionCall, AttentionKernel, Scoring, Tables, repeat_heads
from hpcddp.backends.base import Backend
from hpcddp.backends.choice import BackendChoice
from hpcddp.backends.cuda_attention import Flex, VarlenFlash
from hpcddp.backends.group import Group
from hpcddp.backends.neuron_attention import NkiBounded, NkiFlash
from hpcddp.launch.channel import Channel
from hpcddp.launch.job import Job
from hpcddp.mesh import Mesh
from hpcddp.tensors.nested import map_leaves
from hpcddp.world import World


def planned_world(choice: BackendChoice, mesh: Mesh) -> World:
    """The world of the mesh's own rank, on a backend that makes the choices of the real one."""
    job = _PlannedJob(mesh)
    return World(job, _PlannedBackend(job, choice))


class _PlannedJob(Job):
    """A rank whose peers all agree with it."""

    def __init__(self, mesh: Mesh) -> None:
        topology: Any = SimpleNamespace(local_rank=mesh.rank, local_size=mesh.size)
        self.rank, self.size, self.channel, self.topology = mesh.rank, mesh.size, Channel(), topology


class _PlannedBackend(Backend):
    device = torch.device("cpu")  # the one device whose autocast and autograd every build of torch has
    has_values = False

    def __init__(self, job: Job, choice: BackendChoice) -> None:
        super().__init__(job, choice)
        self.lazy = choice.name == "xla"
        self.has_dtensor = not self.lazy

    @property
    def on_host(self) -> bool:
        return self.name == "cpu"

    @property
    def any_shape(self) -> bool:
        return self.name in ("cpu", "cuda")

    def has_bf16(self) -> bool:
        return self.name == "cuda" or super().has_bf16()

    def attention_kernels(self) -> list[AttentionKernel]:
        if self.choice.on_neuron:
            return [_HollowKernel(NkiFlash() if self.lazy else NkiBounded())]
        return [_HollowKernel(VarlenFlash((8, 0))), _HollowKernel(Flex())] if self.name == "cuda" else []

    def to_device(self, batch: Any) -> Any:
        return batch if self.on_host else map_leaves(torch.clone, batch)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function  # a compiler keeps no more than this does

    def _make_group(self, partition: Sequence[Sequence[int]], own: Sequence[int]) -> Group:
        return _HollowGroup(own, self.job.rank, None)


class _HollowGroup(Group):
    """Its collectives give results of the right shapes."""

    def _all_gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat([tensor] * self.size) for tensor in tensors]

    def _reduce_scatter(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.chunk(self.size)[self.index].clone() for tensor in tensors]


class _HollowKernel(AttentionKernel):
    """Serves the calls that a real kernel does, and takes its memory."""

    def __init__(self, kernel: AttentionKernel) -> None:
        self._kernel, self.name, self.multiple = kernel, kernel.name, kernel.multiple

    def why_unsuited(self, call: AttentionCall, dtype: torch.dtype) -> str | None:
        return self._kernel.why_unsuited(call, dtype)

    def tables(self, positions: Tensor, window: int | None) -> Tables:
        return self._kernel.tables(positions, window)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, tables: Tables, scoring: Scoring) -> Tensor:
        if isinstance(self._kernel, NkiFlash):  # which takes no grouped heads, and a bias for each pair of tokens
            key, value = (repeat_heads(each, query.shape[1]) for each in (key, value))
            query.new_empty(query.shape[2], query.shape[2])
        size = value.shape[3]
        if size != key.shape[3]:
            value = value.new_empty(key.shape) + value[..., :1]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # the CPU's keeps the same tensors as any other
            output = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return output[..., :size].transpose(1, 2)
