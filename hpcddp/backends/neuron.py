"""The native Neuron stack: one NeuronCore for each rank, and the `neuron` process group."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hpcddp.backends.base import Backend
from hpcddp.backends.environment import compiler_narrows
from hpcddp.errors import UsageError


class NeuronBackend(Backend):
    def open(self, transport: str, deterministic: bool) -> None:
        # Importing torch loads this too, unless TORCH_DEVICE_BACKEND_AUTOLOAD=0.
        import torch_neuronx

        # Until the process group has picked this rank's core, even asking for the device count starts the runtime.
        if not dist.is_initialized() and torch_neuronx.is_neuron_runtime_initialized():
            raise UsageError(
                "the Neuron runtime was started before hpcddp.init(), so this rank cannot be given its own core. "
                "Create Neuron tensors, and call torch.neuron or torch.accelerator, only inside init()."
            )
        self._join("neuron")
        self._made_group = False  # a core belongs to its process until exit, so a later init() reuses the group
        self._neuron = sys.modules["torch"].neuron
        self.device = torch.device("neuron", self._neuron.current_device())

    def epsilon(self, precision: str) -> float:
        return super().epsilon("bf16" if compiler_narrows() else precision)

    def _seed_device(self, seed: int) -> None:
        self._neuron.manual_seed(seed)

    def rng_state(self) -> Tensor:
        state: Tensor = self._neuron.get_rng_state()
        return state

    def set_rng_state(self, state: Tensor) -> None:
        host = torch.get_rng_state()
        self._neuron.set_rng_state(state)  # which also reseeds the CPU's generator
        torch.set_rng_state(host)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, backend="neuron", dynamic=False)

    def recompute(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from torch.utils.checkpoint import checkpoint

        if torch.compiler.is_compiling():
            return super().recompute(function, *args, **kwargs)
        # Saved generator state misses the core's own generator, which dropout draws from, so the second pass would
        # use other masks than the first. Seeding does reach it.
        seed = int(torch.randint(1 << 31, (), device="cpu"))

        def run(*inputs: Any) -> Any:
            with self.seeded(seed):
                return function(*inputs, **kwargs)

        return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)

    def synchronize(self) -> None:
        self._neuron.synchronize()

    def peak_memory(self) -> int:
        return int(self._neuron.max_memory_allocated())

    def capacity(self) -> int:
        return self.choice.hardware.rank_memory
