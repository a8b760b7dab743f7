"""One rank's part of a model. Each way of splitting is a function that changes it; `apply.py` has their order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from hpcddp.compat import plain_name
from hpcddp.config.settings import EngineConfig
from hpcddp.mesh import Mesh
from hpcddp.parallel.compiler import Compiler
from hpcddp.parallel.first_step import FirstStep
from hpcddp.parallel.forward_pass import ForwardPass
from hpcddp.parallel.recompute import Recomputed
from hpcddp.runs.result import Kernels
from hpcddp.storage.safetensors import StoredWeight
from hpcddp.tensors.gradient_hooks import GradientHooks
from hpcddp.tensors.index import ModelIndex
from hpcddp.tensors.layout import Layout
from hpcddp.tensors.nested import call
from hpcddp.tensors.placement import LocalTensor, local_part
from hpcddp.tensors.precision import Precision
from hpcddp.world import World


class ParallelModel:
    """The user's module, with what this rank holds of it and where that lies in the whole."""

    def __init__(self, world: World, module: nn.Module, config: EngineConfig, mesh: Mesh) -> None:
        self.job, self.backend, self.channel = world.job, world.backend, world.job.channel
        self.module, self.config, self.mesh = module, config, mesh
        self.everyone, self.alone = range(mesh.size), range(mesh.rank, mesh.rank + 1)
        self.index = ModelIndex.of(module)
        self.precision = Precision.named(config.precision)
        self.forward_pass = ForwardPass(module, world.backend.to_device)
        self.root = module  # what this rank runs: the forward pass's root, or its stage of that
        self.parameters: dict[str, Tensor] = {plain_name(name): value for name, value in module.named_parameters()}
        self.layouts = dict.fromkeys(self.parameters, Layout(self.everyone))
        self.holders: dict[str, Sequence[int]] = {}  # the ranks that have a tensor or a module, where not all do
        self.local_buffers = set(self.index.statistics)  # those that follow each rank's own batches
        self.buffer_shapes = {piece.name: piece.whole_shape for piece in self.buffers()}  # as the model was built
        self._modules = {plain_name(f"{path}."): child for path, child in module.named_modules(remove_duplicate=False)}
        self._modules["."] = self._modules.pop("", module)  # a compiled model's own tensors
        self.sources: dict[str, StoredWeight] = {}  # of the whole model's parameters that began as a file has them
        self.sliced: dict[str, Layout] = {}  # as tensor parallelism has cut them, before any sharding
        self.tensor_styles: dict[nn.Module, str] = {}  # how tensor parallelism has split each module that it has
        # Of some gradients, backward leaves each tensor rank a part. Given any, this returns the sums of those.
        self.sum_parts: Callable[[Mapping[str, Tensor]], dict[str, Tensor]] = lambda gradients: {}
        self.stage_takes_inputs = False  # the root needs the batch's inputs on every stage
        self.first_step = FirstStep(module)
        self.recomputed: list[Recomputed] = []  # the parts of the forward pass that backward runs again
        self.compiler = Compiler(self.backend)  # of the blocks and the loss, unless the root is compiled whole
        # Names the weights of a block that a call only rounds, for fsdp, unless the workload has marked them.
        self.rehearsal: Callable[[nn.Module, Any, Any], set[str]] | None = None
        self.checked = False  # the checks look at the current or last step, so it may wait for the device
        self.own_step = False  # the user's train_step may call any module, and backward, by itself
        self.edits_weights = False  # the user's code between updates may write to them
        self.ignored: list[str] = []  # patterns of names that the user says rightly differ by rank

    @property
    def compiled_whole(self) -> bool:
        """Whether the root is compiled as one, so that no hook can see what passes between its modules."""
        return self.config.compile and not (self.forward_pass.compiles_blocks or self.mesh.tensor > 1)

    def kernels(self) -> Kernels | None:
        """What computes attention and the loss, and what is compiled by now, if the forward pass has chosen that."""
        chosen, compiler = self.forward_pass.kernels, self.compiler
        if chosen is None or not self.config.compile:
            return chosen
        dropped = {"compiler": compiler.problem} if compiler.problem else {}
        return replace(chosen, compiled=tuple(compiler.used), not_used={**chosen.not_used, **dropped})

    def weight(self, name: str) -> LocalTensor:
        """This rank's part of a parameter. FSDP moves a shard now and then, so it is looked up each time."""
        return LocalTensor("weights", name, local_part(self.parameters[name]), self.layouts[name])

    def weights(self) -> list[LocalTensor]:
        return [self.weight(name) for name in self.parameters]

    def holders_of(self, name: str) -> Sequence[int]:
        """The ranks that hold a buffer or a module's other state, which may have appeared since the split."""
        while name and name not in self.holders:
            name = name.rpartition(".")[0]
        return self.holders.get(name, self.everyone)

    def buffers(self) -> list[LocalTensor]:
        found = []
        for raw, buffer in self.module.named_buffers():
            name = plain_name(raw)
            holders = self.holders_of(name)
            if self.mesh.rank in holders:
                found.append(LocalTensor("buffers", name, buffer, Layout(holders), name in self.local_buffers))
        return found

    def hook_gradients(self, seen: Callable[[str, Tensor, Tensor], Any]) -> GradientHooks:
        """Call `seen(name, parameter, gradient)` in backward, before the reduction over the data ranks."""
        return GradientHooks(self.root, self.parameters.items(), seen)

    def whole_gradient(self, name: str, gradient: Tensor) -> Tensor:
        """A gradient as backward gives it, with the other tensor ranks' parts added. All of them must call it."""
        return self.sum_parts({name: gradient}).get(name, gradient)

    def run_stage(self, root: Callable[..., Any], inputs: Any, received: Any) -> Any:
        """Call the root, or a wrapper of it, on a batch's inputs or on what the stage before gave."""
        if self.stage_takes_inputs:
            return root(inputs, received)
        return root(received) if self.mesh.stage > 1 and self.mesh.index("stage") else call(root, inputs)

    def owner_of(self, name: str) -> tuple[nn.Module, str]:
        """The module that has the tensor of this plain name, and the attribute that it is."""
        path, _, attribute = name.rpartition(".")
        return self._modules[f"{path}."], attribute

    def retie(self) -> None:
        """Give each further name of a tied tensor whatever its first name now has."""
        tensors = {piece.name: piece.tensor for piece in self.buffers()} | self.parameters
        for name, aliases in self.index.aliases.items():
            for alias in [name, *aliases] if name in tensors else ():
                setattr(*self.owner_of(alias), tensors[name])
