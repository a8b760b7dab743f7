"""The loss that keeps a mixture of experts balanced: transformers' own, taken over each record by itself.

Each block gives what its routers did as one more result, so the gradient follows the same way through recomputation,
compilation and sharding as the block's own. Those results are added up outside, and pass from stage to stage.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpcddp.compat import forward_hooks
from hpcddp.data.token_rows import IGNORED
from hpcddp.engine.batch import Loss, loss_sum_and_count
from hpcddp.engine.logged import Largest
from hpcddp.errors import UsageError
from hpcddp.parallel.forward_pass import ForwardPass
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.routers import BUSIEST, Router, routed_blocks, top_k
from hpcddp.parallel.tensor import collectives
from hpcddp.parallel.tensor.layers import SEQUENCE
from hpcddp.tensors.nested import batch_rows, tensors_in

# An input beside the tokens: IGNORED for one that does not count, and else a term of its record's weight.
WEIGHTS = "record_weights"
_ASKED = "with_tally"  # the keyword that asks a block for its tally
_SUMS = "sums"  # among the carried tensors, which are otherwise the blocks' loads


def with_weights(inputs: Any, target: Any = None) -> Any:
    """A subclass may have changed the targets, or made samples without weights, in which all but the padding counts."""
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs:
        return inputs
    weights, mask, positions = (inputs.get(name) for name in (WEIGHTS, "attention_mask", "position_ids"))
    if weights is None:
        counts = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
        if isinstance(mask, Tensor) and mask.shape == counts.shape:
            counts = mask != 0
        elif isinstance(positions, Tensor) and positions.shape == counts.shape:
            counts = (positions > 0) | (positions.roll(-1, 1) > 0)
        weights = torch.where(counts, 1, IGNORED)
    return {**inputs, WEIGHTS: _by_target(weights, target)}


def _by_target(weights: Tensor, target: Any) -> Tensor:
    """Where the target is the next tokens, a record weighs as much as its trained ones."""
    if not isinstance(target, Tensor) or target.shape != weights.shape:
        return weights
    return torch.where(weights == IGNORED, weights, (target != IGNORED).to(weights.dtype))


class Routed(NamedTuple):
    """What the root of a mixture of experts gives in training. `judge` takes it apart."""

    output: Any
    loads: Largest
    coefficient: float
    weights: Tensor
    records: Tensor | None = None  # of each token, by the place of their first
    balance: Tensor | None = None  # each token's term of its record's loss


def judge(loss: Loss | None, output: Any, target: Any) -> Any:
    """`loss(output, target)`, with the routers' terms if there are any. Without `loss`, the output is its value."""
    if not isinstance(output, Routed):
        return output if loss is None else loss(output, target)
    value = judge(loss, output.output, target)
    terms = dict(value) if isinstance(value, Mapping) else {"loss": value}
    if output.balance is not None and output.records is not None:
        total, count = loss_sum_and_count(value, 1 if loss is None else batch_rows(None, target))
        weights = _by_target(output.weights, None if loss is None else target).clamp(min=0).flatten().float()
        balance, weight = (output.balance * _of_record(weights, output.records)).sum(), weights.sum()
        terms["loss"] = total + output.coefficient * balance * (count / weight.clamp(min=1)), count
        terms["router_loss"] = balance, weight
    return terms | {BUSIEST: output.loads}


@dataclass(frozen=True)
class RouterLoss:
    """Calling it has a forward pass of this model give `Routed`. With no coefficient, the loads are still counted."""

    coefficient: float

    def __call__(self, forward_pass: ForwardPass, model: nn.Module, split: ParallelModel | None = None) -> None:
        """`split` is None for a plain copy. Otherwise every rank must call it."""
        blocks, largest = routed_blocks(model), torch.topk if split is None or split.backend.any_shape else top_k
        for block, routers in blocks.values():
            block.forward = _Tallying(block.forward, routers, bool(self.coefficient), largest)
        root, modules = forward_pass.root, {path: block for path, (block, _) in blocks.items()}
        root.forward = _Collecting(root.forward, modules, self.coefficient, forward_pass.carried, split)
        forward_pass.amendment, forward_pass.compiles_blocks = self, True


class _Tally(NamedTuple):
    """A block's last result. For each token and expert it has 1 if that was chosen, and then the loss's two terms."""

    values: Tensor
    alone: bool  # the block's own result is no tuple


class _Tallying:
    """The forward() of a block that has routers."""

    def __init__(self, forward: Callable[..., Any], routers: list[Router], for_loss: bool, largest: Callable[..., Any]):
        self._forward, self._for_loss, self._largest = forward, for_loss, largest
        self._seen: list[tuple[Any, int, int]] | None = None
        for router in routers:
            router.module.register_forward_hook(partial(self._see, router.slot, router.picks))

    def _see(self, slot: int, picks: int, module: nn.Module, args: Any, output: Any) -> None:
        if self._seen is not None:
            self._seen.append((output, slot, picks))

    def __call__(self, *args: Any, with_tally: bool = False, **kwargs: Any) -> Any:
        self._seen = [] if with_tally else None
        output = self._forward(*args, **kwargs)
        seen, self._seen = self._seen, None
        if not seen:
            return output
        tokens = next(tensors_in((args, kwargs))).shape[:2]
        tallies = [self._tally(*each, tokens) for each in seen]
        table = tallies[-1][:1] + [sum(terms[1:], terms[0]) for terms in list(zip(*tallies))[1:]]
        alone = isinstance(output, Tensor)
        return *([output] if alone else output), _Tally(torch.cat(table, -1), alone)

    def _tally(self, output: Any, slot: int, picks: int, tokens: torch.Size) -> list[Tensor]:
        results = output if isinstance(output, tuple) else (output,) * (slot + 1)
        if results[slot].shape[:-1].numel() != tokens.numel():
            raise UsageError("this model's routers give no score for each token and expert; use --router-loss 0.")
        logits = results[slot].reshape(*tokens, -1).float()
        numbers = torch.arange(logits.shape[-1], device=logits.device)

        def marked(indices: Tensor) -> Tensor:
            return (indices.reshape(*tokens, -1, 1) == numbers).any(2).float()

        # Some routers choose by more than their logits, and the loss does not follow them in that.
        choices = [each for each in tensors_in(results) if each.dim() > 1 and not each.is_floating_point()]
        if choices and not self._for_loss:
            return [marked(choices[0])]
        probabilities = logits.softmax(-1)
        likeliest = marked(self._largest(probabilities.detach(), picks)[1])
        return [marked(choices[0]) if choices else likeliest, *([likeliest, probabilities] if self._for_loss else [])]


class _Collecting:
    """The forward() of the root, which takes the model's inputs as keywords or as its first argument."""

    def __init__(
        self,
        forward: Callable[..., Any],
        blocks: Mapping[str, nn.Module],
        coefficient: float,
        carried: dict[str, Tensor],
        split: ParallelModel | None,
    ) -> None:
        self._forward, self._blocks, self._coefficient = forward, blocks, coefficient
        self._carried, self._compiler = carried, split.compiler if split else None
        # The ranks among which the blocks' tokens are split.
        self._group = split.backend.group(split.mesh, "tensor") if split and split.config.sequence_parallel else None
        # A hook of the user's expects the block's own result. All others are to see the tally too.
        self._hooked = {path for path, block in blocks.items() if any(map(_is_users, forward_hooks(block)))}

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        nested = bool(args) and isinstance(args[0], Mapping)
        inputs = dict(with_weights(args[0] if nested else kwargs))
        weights = inputs.pop(WEIGHTS, None)
        run = partial(self._forward, inputs, *args[1:], **kwargs) if nested else partial(self._forward, *args, **inputs)
        tried = self._compiler is not None and self._compiler.trial is not None  # on the blocks as they will train
        if weights is None or not (torch.is_grad_enabled() or tried):
            return run()
        counts = (weights != IGNORED).float()
        own = counts if self._group is None else self._group.own_chunk(counts, SEQUENCE)
        with ExitStack() as stack:
            stack.callback(self._carried.clear)
            # Added for each call, they are outside the hooks of FSDP and of the checks.
            for path, block in self._blocks.items():
                stack.enter_context(block.register_forward_pre_hook(_ask, prepend=True, with_kwargs=True))
                take = partial(self._take, path, own)
                stack.enter_context(block.register_forward_hook(take, prepend=path in self._hooked))
            output = run()
            found = dict(self._carried)
        sums = found.pop(_SUMS, None)
        if not found:
            return output
        loads = torch.stack([found[path] for path in self._blocks if path in found])
        if self._group is not None:
            self._group.all_reduce([loads])
            sums = None if sums is None else collectives.all_gather(sums, self._group, SEQUENCE)
        balance = () if sums is None else _balance(sums * counts[..., None], inputs.get("position_ids"))
        return Routed(output, Largest(loads, counts.sum()), self._coefficient, weights, *balance)

    def _take(self, path: str, counts: Tensor, block: nn.Module, args: Any, output: Any) -> Any:
        if not (isinstance(output, tuple) and isinstance(output[-1], _Tally)):
            return None  # another stage has this block
        tally, carried = output[-1].values, self._carried
        experts = tally.shape[-1] // (3 if self._coefficient else 1)
        if tally.shape[:2] == counts.shape:
            carried[path] = (tally.detach()[..., :experts] * counts[..., None]).sum((0, 1))
        elif self._coefficient:
            raise UsageError(
                "this model rearranges its rows, so no record's router loss is known; use --router-loss 0."
            )
        if self._coefficient:
            carried[_SUMS] = tally[..., experts:] + carried.get(_SUMS, 0)
        return output[0] if output[-1].alone else output[:-1]


def _ask(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return args, {**kwargs, _ASKED: True}


def _is_users(hook: Callable[..., Any]) -> bool:
    return not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("hpcddp.")


def _balance(sums: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's record and its term, from its picks and probabilities over all routers. Every shape is fixed."""
    rows, length, _ = sums.shape
    places = torch.arange(rows * length, device=sums.device).view(rows, length)
    firsts = places[:, :1].expand(rows, length) if positions is None else (places - positions).clamp(min=0)
    records, (picks, probabilities) = firsts.flatten(), sums.flatten(0, 1).chunk(2, -1)
    routings = _of_record(probabilities.detach().sum(-1).round(), records).clamp(min=1)
    terms = (_of_record(picks.detach(), records) * probabilities).sum(-1)
    return records, picks.shape[-1] * terms / routings.square()


def _of_record(values: Tensor, records: Tensor) -> Tensor:
    """For each token, its record's sum. They are whole numbers, so the order in which a device adds changes no bit."""
    return torch.zeros_like(values).index_add(0, records, values).index_select(0, records)
