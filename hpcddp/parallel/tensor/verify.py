"""Showing, before the first update, that a tensor plan computes what the whole model does.

A plan says how weights are cut, but not that the code between them treats each head or token by itself. So rank 0 gives
a copy random weights and runs it on the CPU, whole and then split among threads. Of a large model it takes one block of
each kind.
"""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpcddp.backends.group import Group
from hpcddp.errors import UsageError
from hpcddp.parallel.blocks import count_parameters
from hpcddp.parallel.copying import copy_model
from hpcddp.parallel.experts import ExpertsForward, find_experts
from hpcddp.parallel.tensor.layers import GradientSums, change_hidden, split_layers
from hpcddp.parallel.tensor.plan import TensorPlan
from hpcddp.parallel.tensor.styles import WITHOUT
from hpcddp.parallel.tensor.vocabulary import whole_logits
from hpcddp.parallel.weights import replace_values
from hpcddp.tensors.layout import Layout
from hpcddp.tensors.nested import batch_rows, call, map_leaves, take_rows, tensors_in
from hpcddp.tensors.placement import LocalTensor
from hpcddp.tensors.writes import Writes

_WHOLE_PARAMETERS = 1 << 22
_TOKENS = 8
_TOLERANCE = 1e-3  # of a tensor's norm; a wrong split is off by about its whole size


class _ThreadGroup(Group):
    def __init__(self, ranks: Sequence[int], rank: int, board: dict[int, Tensor], gate: threading.Barrier) -> None:
        super().__init__(ranks, rank, None)
        self._rank, self._board, self._gate = rank, board, gate

    def _exchange(self, tensor: Tensor) -> Tensor:
        self._board[self._rank] = tensor
        self._gate.wait()
        everyone = torch.stack([self._board[rank] for rank in self.ranks])
        self._gate.wait()
        return everyone

    def _all_reduce(self, tensors: Sequence[Tensor], op: str) -> None:
        for tensor in tensors:
            everyone = self._exchange(tensor)
            tensor.copy_(everyone.sum(0) if op == "sum" else everyone.amax(0))

    def _all_gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self._exchange(tensor).flatten(0, 1) for tensor in tensors]

    def _reduce_scatter(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self._exchange(tensor).sum(0).chunk(self.size)[self.index] for tensor in tensors]


class _Enough(Exception):
    pass


def verify_plan(outline: nn.Module, plan: TensorPlan, sequence: bool, inputs: Any) -> None:
    """`outline` is a copy of the model from before the split, on the meta device. It is used up."""
    for module in outline.modules():  # not by eval(), whose overrides may want real weights
        module.training = False
    inputs = _short_input(outline, map_leaves(lambda tensor: tensor.detach().cpu(), inputs), plan.degree)
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        if count_parameters(outline) <= _WHOLE_PARAMETERS or not plan.blocks:
            return _compare(outline, plan, sequence, "the model", lambda model: (call(model, inputs), None))
        kinds = {repr(outline.get_submodule(path)): path for path in reversed(plan.blocks)}
        waiting = {path: copy_model(outline.get_submodule(path)) for path in kinds.values()}

        def intercept(path: str, block: nn.Module, args: Any, kwargs: Any) -> None:
            hidden = torch.randn(next(tensors_in((args, kwargs))).shape)

            def run(candidate: nn.Module) -> tuple[Any, Tensor]:
                leaf = hidden.clone().requires_grad_()
                positional, named = change_hidden(lambda _: leaf.clone(), args, kwargs)
                return candidate(*positional, **named), leaf

            with torch.enable_grad():
                _compare(waiting.pop(path), plan.within(path), sequence, path, run)
            if not waiting:
                raise _Enough

        for parameter in outline.parameters():  # enough to reach each block with its arguments, in no memory
            replace_values(parameter, torch.full((), 0.01, dtype=_trial_type(parameter)).expand(parameter.shape))
        for experts in find_experts(outline).values():  # a grouped product would refuse such weights
            ExpertsForward.of(experts)
        for path in waiting:
            outline.get_submodule(path).register_forward_pre_hook(partial(intercept, path), with_kwargs=True)
        with suppress(_Enough), torch.no_grad():
            call(outline, inputs)


def _trial_type(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32) if parameter.is_floating_point() else parameter.dtype


def _trial_values(parameter: Tensor, seed: int) -> Tensor:
    if not (parameter.is_floating_point() or parameter.is_complex()):  # perhaps indices, of which 0 is valid
        return torch.zeros(parameter.shape, dtype=parameter.dtype)
    generator = torch.Generator().manual_seed(1000 + seed)  # apart from the seeds of the input and the gradient
    values = torch.randn(parameter.shape, dtype=_trial_type(parameter), generator=generator)
    return values.mul_(values.shape[-1] ** -0.5) if values.dim() > 1 else 1 + values / 10


def _short_input(model: nn.Module, inputs: Any, degree: int) -> Any:
    """One sample, and of a Hugging Face decoder's only the first tokens."""
    config = getattr(model, "config", None)
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else next(tensors_in(inputs))
    if tokens is not None and not getattr(config, "is_encoder_decoder", True):
        return {"input_ids": tokens[:1, : degree * -(-_TOKENS // degree)], "use_cache": False}
    return take_rows(inputs, batch_rows(inputs, None), slice(1))


def _outcome(model: nn.Module, run: Any) -> dict[str, Tensor | None]:
    """The outputs, and all gradients of a fixed random combination of them."""
    output, leaf = run(model)
    outputs = [tensor for tensor in tensors_in(whole_logits(output)) if tensor.requires_grad][:1]
    generator = torch.Generator().manual_seed(1)
    torch.autograd.backward(outputs, [torch.randn(out.shape, generator=generator, dtype=out.dtype) for out in outputs])
    found: dict[str, Tensor | None] = {"its output": outputs[0].detach() if outputs else None}
    found["the gradient of its input"] = None if leaf is None else leaf.grad
    return found | {f"the gradient of {name}": parameter.grad for name, parameter in model.named_parameters()}


def _compare(outline: nn.Module, plan: TensorPlan, sequence: bool, what: str, run: Any) -> None:
    twins = [copy_model(outline) for _ in range(plan.degree)]
    wholes = list(outline.parameters())  # now, since a pass through peft's adapted experts changes their order
    for seed, parameter in enumerate(wholes):
        replace_values(parameter, _trial_values(parameter, seed))
    writes = Writes(dict(outline.named_parameters()))
    expected = _outcome(outline, run)
    written = writes.counted().union(writes.changed())  # the copies cannot share those
    board: dict[int, Tensor] = {}
    gate = threading.Barrier(plan.degree, timeout=600)

    def own_part(name: str, whole: Tensor, index: int) -> Tensor:
        if name not in plan.cuts:
            return whole
        cut = plan.cuts[name]
        part = LocalTensor("", name, torch.empty(0), Layout((), cut.shape, cut.spans(index))).cut(whole)
        missing = [0, cut.local_shape[0] - len(part)]
        return nn.functional.pad(part, [0, 0] * (part.dim() - 1) + missing) if any(missing) else part

    def rank(index: int) -> str | None:
        def group_of(size: int) -> Group:
            return _ThreadGroup(range(index // size * size, (index // size + 1) * size), index, board, gate)

        try:
            twin = twins[index]
            summed = split_layers(twin, plan, group_of(plan.degree), sequence, torch.device("cpu"), None)
            sums = GradientSums(plan, summed, group_of)
            for seed, ((name, parameter), whole) in enumerate(zip(twin.named_parameters(), wholes)):
                values = _trial_values(whole, seed) if name in written else whole.detach()
                replace_values(parameter, own_part(name, values, index))
                if parameter.requires_grad:
                    parameter.register_hook(partial(sums.complete, name, whole))
            found = _outcome(twin, run)
        except BaseException:
            gate.abort()
            raise
        largest = max(float(tensor.norm()) for tensor in expected.values() if tensor is not None)
        for key, plain in expected.items():
            wanted = None if plain is None else own_part(key.removeprefix("the gradient of "), plain, index)
            if _differ(found[key], wanted, largest):
                return f"{key} differs"
        return None

    with ThreadPoolExecutor(plan.degree) as pool:
        futures = [pool.submit(rank, index) for index in range(plan.degree)]
    errors = [error for future in futures if (error := future.exception())]
    error = next((error for error in errors if not isinstance(error, threading.BrokenBarrierError)), None)
    if isinstance(error, UsageError):
        raise error
    problems = [f"it fails with {type(error).__name__}: {error}"] if errors else [done.result() for done in futures]
    if problem := next(filter(None, problems), None):
        fix = f"Drop --sequence-parallel, or {WITHOUT}" if sequence else f"Give a tensor_plan of your own, or {WITHOUT}"
        raise UsageError(
            f"split {plan.degree} ways by the tensor plan, {what} ({type(outline).__name__}) does not compute what it "
            f"does whole: {problem.splitlines()[0]}. {fix}."
        )


def _differ(found: Tensor | None, wanted: Tensor | None, largest: float) -> bool:
    if found is None or wanted is None:
        return found is not wanted
    allowed = _TOLERANCE * float(wanted.norm()) + 1e-6 * largest
    return found.shape != wanted.shape or not float((found - wanted).norm()) <= allowed
