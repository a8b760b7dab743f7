"""What a forward pass keeps for backward, seen on tensors that have shapes and no values."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hpcddp.compat import dispatch_mode
from hpcddp.parallel.blocks import find_blocks
from hpcddp.tensors.nested import batch_rows, call, tensors_in


class Kind(IntEnum):
    """What a tensor's size follows. The result of an operator is of its inputs' highest kind."""

    CONSTANT = 0  # not the batch
    INPUT = 1  # the batch and no weight, as a mask does; every tensor rank has all of it
    WHOLE = 2  # an activation that only sequence parallelism splits
    SPLIT = 3  # one that tensor parallelism splits


@dataclass(eq=False)
class Storage:
    """One allocation, which its views share."""

    size: int
    weight: str | None = None  # the parameter or buffer that it is
    given: bool = False  # as a part of the batch


@dataclass(frozen=True)
class Kept:
    """A storage that backward needs, and where the model was when it was kept."""

    storage: Storage
    layer: nn.Module  # the last one with weights of its own to be called
    block: nn.Module | None


@dataclass
class Flow:
    """Each storage's kind under one tensor plan."""

    kinds: dict[Storage, Kind] = field(default_factory=dict)
    sources: dict[Storage, str] = field(default_factory=dict)  # the weight that a constant is made from, as a cast is
    gathered: set[Storage] = field(default_factory=set)  # the inputs of layers that are split by columns


@dataclass
class Trace:
    rows: int  # the samples that were traced
    kept: dict[Storage, Kept] = field(default_factory=dict)
    block_inputs: list[Kept] = field(default_factory=list)  # all that activation checkpointing keeps of a block
    sequence: int | None = None  # the length that sequence parallelism would split
    operators: list[tuple[str, list[Storage], list[Storage]]] = field(default_factory=list)

    def flow(self, splitting: Collection[str], joining: Collection[str]) -> Flow:
        """A product with one of the `splitting` weights is split, until it meets one of the `joining` ones."""
        flow = Flow()
        for name, inputs, outputs in self.operators:
            for storage in inputs:
                flow.kinds.setdefault(storage, Kind.INPUT if storage.given else Kind.CONSTANT)
                if storage.weight is not None:
                    flow.sources[storage] = storage.weight
            kind = max((flow.kinds[storage] for storage in inputs), default=Kind.CONSTANT)
            weights = [flow.sources[storage] for storage in inputs if storage in flow.sources]
            if kind > Kind.CONSTANT and weights:
                kind = max(kind, Kind.WHOLE)
                if any(weight in joining for weight in weights):
                    kind = Kind.WHOLE
                elif name != "embedding" and any(weight in splitting for weight in weights):
                    flow.gathered.update(inputs)
                    kind = Kind.SPLIT
            for storage in outputs:
                if storage.weight is None:
                    flow.kinds[storage] = kind
                    if kind == Kind.CONSTANT and weights:
                        flow.sources[storage] = weights[0]
        return flow


def trace_step(model: nn.Module, loss: Callable[[Any, Any], Any], batch: tuple[Any, Any]) -> Trace:
    """Run the model and the loss once. Its weights and the batch must be fake tensors, or this costs their memory."""
    recorder = _Recorder(model, batch)

    class Recording(dispatch_mode()):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            output = operator(*args, **(kwargs or {}))
            if not operator.is_view:
                recorder.operate(operator.overloadpacket.__name__, (args, kwargs), output)
            return output

    with ExitStack() as stack:
        for module in model.modules():
            if any(True for _ in module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_pre_hook(recorder.enter_layer))
        for block in find_blocks(model, by_size=False):
            stack.enter_context(block.register_forward_pre_hook(recorder.enter_block, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(recorder.leave_block))
        with torch.autograd.graph.saved_tensors_hooks(recorder.keep, lambda tensor: tensor), Recording():
            loss(call(model, batch[0]), batch[1])
    return recorder.trace


class _Recorder:
    def __init__(self, model: nn.Module, batch: tuple[Any, Any]) -> None:
        self.trace = Trace(batch_rows(*batch))
        self._storages = WeakIdKeyDictionary()
        self._layer: nn.Module = model
        self._block: nn.Module | None = None
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            for storage in self._storages_in(tensor):
                storage.weight = name
        for storage in self._storages_in(batch):
            storage.given = True

    def _storages_in(self, value: Any) -> list[Storage]:
        memories = [tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided]
        return [self._storages.setdefault(memory, Storage(memory.nbytes())) for memory in memories]

    def operate(self, name: str, arguments: Any, output: Any) -> None:
        outputs = self._storages_in(output)
        if outputs:
            self.trace.operators.append((name, self._storages_in(arguments), outputs))

    def keep(self, tensor: Tensor) -> Tensor:
        for storage in self._storages_in(tensor):
            if storage.weight is None:
                self.trace.kept.setdefault(storage, Kept(storage, self._layer, self._block))
        return tensor.detach()  # or an operator's own output would keep its node alive for ever

    def enter_layer(self, module: nn.Module, args: Any) -> None:
        self._layer = module

    def enter_block(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        hidden = next(tensors_in((args, kwargs)), None)
        if not self.trace.block_inputs and hidden is not None and hidden.dim() >= 3:
            self.trace.sequence = hidden.shape[1]
        self._layer = self._block = block
        self.trace.block_inputs += [Kept(storage, block, block) for storage in self._storages_in((args, kwargs))]

    def leave_block(self, block: nn.Module, args: Any, output: Any) -> None:
        self._block = None
