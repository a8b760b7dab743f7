"""Refusing, as it happens, what FSDP would silently get wrong."""

from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from hpcddp import compat
from hpcddp.errors import UsageError
from hpcddp.mesh import DATA
from hpcddp.parallel.model import ParallelModel
from hpcddp.tensors.nested import tensors_in

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_OTHER_BLOCKS = "ranks run different blocks, as routed experts do; all must run the same blocks in the same order"


class FsdpGuard:
    """Every rank must make it, with the units in the model's order and so the root first.

    An accelerator's unchecked steps get only what needs no waiting: ranks compare the order of their units once before
    the update, and a gathered weight is compared only if torch has counted a write to it.
    """

    def __init__(self, model: ParallelModel, units: list[Any], sharded: dict[str, Tensor]) -> None:
        self._model, self._sharded = model, sharded
        self._written: dict[str, Tensor] = {}
        self._copies: dict[str, Tensor] = {}  # FSDP gathers each weight into the same parameter every time
        self._versions: dict[str, int] = {}  # of those copies
        self._suspicious = False  # torch has counted a write to one
        self._order: int | None = None  # a hash of the units entered since ranks last compared them
        self._data_ranks = model.backend.group(model.mesh, *DATA)
        DTensor.data = _GuardedData()  # type: ignore[assignment]
        names = {id(parameter): name for name, parameter in sharded.items()}
        for name, parameter in sharded.items():
            vars(parameter)["hpcddp_name"] = name
        for number, unit in reversed(list(enumerate(units))):  # the root has what no inner unit has taken
            slots = [
                (names.pop(id(parameter)), owner, attribute)
                for owner in unit.modules()
                for attribute, parameter in owner.named_parameters(recurse=False)
                if id(parameter) in names
            ]
            # Each of these goes before FSDP's own hook.
            unit.register_forward_hook(partial(self._compare_copies, slots), prepend=True)
            unit.register_forward_hook(_forbid_double_backward, prepend=True)
            unit.register_forward_pre_hook(partial(self._forbid_lent_weights, slots), prepend=True)
            unit.register_forward_pre_hook(_forbid_sparse_inputs, with_kwargs=True, prepend=True)
            if number:
                _InputTrial(unit)
            if len(units) > 1 and self._data_ranks.size > 1:
                register = unit.register_forward_pre_hook if number else unit.register_forward_hook
                register(partial(self._meet, number), prepend=True)

    def _may_wait(self) -> bool:
        model = self._model
        return model.backend.on_host or model.checked or model.first_step.pending or not model.module.training

    @torch.compiler.disable
    def _meet(self, number: int, *_: object) -> None:
        """Ranks that entered different units would gather a weight from shards of several. 0 is the pass's end."""
        model, own = self._model, np.array([number, number**2], np.float64)
        if model.mesh.stage == 1 and not self._may_wait():
            self._order = hash((self._order or 0, number)) % (1 << 20)
            return
        if model.mesh.stage == 1:  # all ranks are here, so the device need not be waited for
            total, squares = model.channel.sum(own) / model.mesh.size
        else:
            sums = torch.from_numpy(own).to(model.backend.device, torch.float32)
            self._data_ranks.all_reduce([sums], observed=False)
            total, squares = sums.cpu().numpy() / self._data_ranks.size
        if abs(total - number) + abs(squares - number**2) > 1e-6 * (1 + number**2):
            refuse(_OTHER_BLOCKS)

    @torch.compiler.disable
    def _forbid_lent_weights(self, slots: list[tuple[str, nn.Module, str]], *_: object) -> None:
        """FSDP is about to put the unit's own weights in their place."""
        for name, owner, attribute in slots:
            held = getattr(owner, attribute)
            gathered = held is self._copies[name] if name in self._copies else type(held) is nn.Parameter
            if not gathered and held is not self._sharded[name]:
                refuse(f"a block is called with another tensor for {name}, as by functional_call, which is ignored")

    @torch.compiler.disable
    @torch.no_grad()
    def _compare_copies(self, slots: list[tuple[str, nn.Module, str]], *_: object) -> None:
        """A unit computes with gathered copies of its weights, so whatever forward() writes to those is lost."""
        index, may_wait = self._model.mesh.index("shard"), self._may_wait()
        for name, owner, attribute in slots:
            copy, own = getattr(owner, attribute), compat.shard_of(self._sharded[name])
            if copy.requires_grad and name in self._model.index.frozen:  # also on a rank whose shard is empty
                refuse(f"{name} was frozen when the model was split, and cannot be unfrozen")
            if compat.is_dtensor(copy):
                continue
            self._copies[name] = copy
            before, self._versions[name] = self._versions.get(name), compat.version_of(copy)
            self._suspicious |= before != self._versions[name]
            if not own.numel() or not (may_wait or self._suspicious):
                continue
            start, bits = index * -(-len(copy) // self._model.mesh.shard), _BITS[copy.element_size()]
            gathered, own = copy[start : start + len(own)].view(bits), own.to(copy.dtype).view(bits)
            if own.is_cpu and torch.equal(gathered, own):  # several times faster, where reading is free
                continue
            differs = gathered.ne(own).any()
            self._written[name] = differs | self._written[name] if name in self._written else differs

    def check_weights(self) -> None:
        """Call before each update, and after a pass that evaluates."""
        order, self._order = self._order, None
        if order is not None:
            total, squares = self._model.channel.sum(np.array([order, order**2], np.int64)).tolist()
            if total**2 != squares * self._model.mesh.size:  # which only equal numbers satisfy
                refuse(_OTHER_BLOCKS)
        if self._written and (self._suspicious or self._may_wait()):
            written, self._written = self._written, {}
            flags = torch.stack(list(written.values())).tolist()
            if any(flags):
                refuse(f"forward() writes to the weight {list(written)[flags.index(True)]}, and the write is lost")
        self._suspicious = False
        for name in self._model.index.frozen.intersection(self._sharded):
            if self._sharded[name].requires_grad:
                refuse(f"{name} was frozen when the model was split, and cannot be unfrozen")


class _InputTrial:
    """FSDP hands a unit views of its inputs, which torch lets nothing write to. Its first call gets copies."""

    def __init__(self, unit: nn.Module) -> None:
        self._copies: list[Tensor] = []
        self._hooks = [unit.register_forward_pre_hook(self._copy), unit.register_forward_hook(self._check)]

    @torch.compiler.disable
    def _copy(self, unit: nn.Module, args: Any) -> Any:
        own = [value.clone() if type(value) is Tensor and value.requires_grad else value for value in args]
        self._copies = [copy for copy, value in zip(own, args) if copy is not value]
        return tuple(own)

    @torch.compiler.disable
    def _check(self, unit: nn.Module, *_: object) -> None:
        copies, self._copies = self._copies, []
        if any(map(compat.version_of, copies)):
            refuse("a block changes its input in place, as ReLU(inplace=True) does, which torch does not allow")
        for hook in self._hooks if torch.is_grad_enabled() else ():
            hook.remove()


@torch.compiler.disable
def _forbid_sparse_inputs(module: nn.Module, args: Any, kwargs: Any) -> None:
    if any(tensor.layout != torch.strided and tensor.requires_grad for tensor in tensors_in((args, kwargs))):
        refuse("a block takes a sparse tensor that needs a gradient, which torch cannot give it")


@torch.compiler.disable
def _forbid_double_backward(module: nn.Module, inputs: Any, output: Any) -> None:
    for tensor in tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(_refuse_graph)


def _refuse_graph(gradient: Tensor) -> None:
    if torch.is_grad_enabled():  # as it is in backward only under create_graph
        refuse("the model or its loss calls autograd.grad with create_graph, whose graph outlives a unit's weights")


def refuse(problem: str) -> NoReturn:
    """Raise the refusal."""
    raise UsageError(f"{problem} under fsdp. Use --strategy zero1, which keeps each weight whole.")


class _GuardedData:
    """Assigning to a DTensor's `data` changes nothing, and says nothing. This stands in for the attribute."""

    def __get__(self, tensor: Any, owner: type) -> Any:
        return self if tensor is None else Tensor.data.__get__(tensor)  # type: ignore[attr-defined]

    def __set__(self, tensor: Any, value: Any) -> None:
        name = getattr(tensor, "hpcddp_name", None)
        if name is None:
            Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]
        elif not compat.shard_of(value).is_set_to(compat.shard_of(tensor)):  # `weight.data += x` assigns too
            refuse(f"the model or its optimizer assigns to {name}.data, where copy_() would work; that is lost")
