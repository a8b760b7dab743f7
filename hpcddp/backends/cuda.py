"""One GPU for each rank, joined by NCCL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hpcddp.backends.attention import AttentionKernel
from hpcddp.backends.base import Backend
from hpcddp.backends.cuda_attention import Flex, VarlenFlash
from hpcddp.errors import UsageError, name_ranks


def refuse_sharing(devices: list[str]) -> None:
    """`devices` names each rank's GPU."""
    holders: dict[str, list[int]] = {}
    for rank, device in enumerate(devices):
        holders.setdefault(device, []).append(rank)
    for device, ranks in holders.items():
        if len(ranks) > 1:
            raise UsageError(
                f"{name_ranks(ranks)} would share one GPU ({device}), which NCCL cannot do. Start one rank for each "
                "GPU, and do not export one id in CUDA_VISIBLE_DEVICES for the whole job."
            ).on_every_rank()


def _operators() -> list[Any]:
    """The settings of the operators that can run fp32 as TF32."""
    cudnn: Any = torch.backends.cudnn
    return [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]


class CudaBackend(Backend):
    def open(self, transport: str, deterministic: bool) -> None:
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read when cuBLAS starts
            torch.backends.cudnn.benchmark = False
            torch.backends.cudnn.deterministic = True
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cuda.matmul.allow_tf32 = False
            # The flags above leave a TF32 that was asked of all backends in force, and these alone would make
            # torch raise wherever those flags are read.
            for operator in _operators():
                operator.fp32_precision = "ieee"
        self.device = self.job.channel.together(self._pick_device)
        torch.cuda.set_device(self.device)
        identity = f"{torch.cuda.get_device_properties(self.device).uuid} on {self.job.host}"
        refuse_sharing(self.job.channel.allgather(identity))
        self._join("nccl")

    def _pick_device(self) -> torch.device:
        if not torch.cuda.is_available():
            raise UsageError(
                f"this node has GPUs, but torch {torch.__version__} cannot use them. Install a CUDA build of torch "
                "that suits the driver and ask Slurm for GPUs, or use --backend cpu."
            )
        # Slurm may show a task only its own GPU, or those of its socket. Too many ranks show up as a shared GPU.
        return torch.device("cuda", self.job.topology.local_rank % torch.cuda.device_count())

    def has_bf16(self) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def has_fp8(self) -> bool:
        return torch.version.hip is None and torch.cuda.get_device_capability(self.device) >= (8, 9)

    def attention_kernels(self) -> list[AttentionKernel]:
        return [VarlenFlash(torch.cuda.get_device_capability(self.device)), Flex()]

    def epsilon(self, precision: str) -> float:
        # Reading allow_tf32 raises once a workload has set fp32_precision, which reflects either way of asking.
        tf32 = any(operator.fp32_precision == "tf32" for operator in _operators())
        return max(super().epsilon(precision), 2.0**-10 if tf32 else 0.0)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        before = self.rng_state()
        try:
            with super().seeded(seed):
                yield
        finally:
            self.set_rng_state(before)

    def _seed_device(self, seed: int) -> None:
        torch.cuda.manual_seed(seed)

    def rng_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device)

    def set_rng_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def capacity(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).total_memory)
