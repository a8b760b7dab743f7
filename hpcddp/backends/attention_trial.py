"""Choosing among a backend's attention kernels: the first that agrees with the plain computation on every rank."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpcddp.backends.attention import AttentionCall, AttentionKernel, PlainAttention, Scoring, first_keys
from hpcddp.backends.base import Backend
from hpcddp.backends.environment import extracting_graphs
from hpcddp.launch.logs import log

_LENGTHS = (37, 1, 300, 2, 129, 64)  # of the sample's records, over and over
_BEYOND_WINDOW = 700  # tokens, in its one long record
_RESULTS = ("output", "gradient of the queries", "gradient of the keys", "gradient of the values")
_LEAST_EPSILON = 2.0**-15  # devices approximate exp and tanh


class Demand(NamedTuple):
    """What a run would ask of a kernel."""

    calls: Sequence[AttentionCall]
    dtype: torch.dtype
    row: int | None  # its length, unless that may be rounded up to suit the kernel


def choose_kernel(backend: Backend, demand: Demand) -> tuple[AttentionKernel | None, dict[str, str]]:
    """The kernel to use, if any, and why not those that the backend prefers to it. Every rank must call it."""
    reasons: dict[str, str] = {}
    for kernel in backend.attention_kernels():
        # Ranks may have different devices, so even what is known in advance is shared.
        reason = backend.job.first_reason(_why_unsuited(kernel, demand))
        if not reason and backend.has_values and (reason := backend.job.first_reason(_try(backend, kernel, demand))):
            log.warning(f"the attention kernel {kernel.name} is dropped, which costs only speed and memory: {reason}.")
        if not reason:
            return kernel, reasons
        reasons[kernel.name] = reason
    return None, reasons


def _why_unsuited(kernel: AttentionKernel, demand: Demand) -> str | None:
    lacks = next(filter(None, (kernel.why_unsuited(call, demand.dtype) for call in demand.calls)), None)
    if not lacks and demand.row and demand.row % kernel.multiple:
        return f"it needs a --context that is a multiple of {kernel.multiple}"
    return lacks


def _try(backend: Backend, kernel: AttentionKernel, demand: Demand) -> str | None:
    def compare() -> list[str | None]:
        kernel.load()
        return [_compare(backend, kernel, call, demand) for call in demand.calls]

    return first_fault(backend, compare)


def first_fault(backend: Backend, compare: Callable[[], list[str | None]]) -> str | None:
    """What is wrong with a kernel on this rank. Vendors' code and compilers fail in too many ways to foresee."""
    try:
        with torch.enable_grad():
            faults = compare()
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"it raises {type(error).__name__} ({first_line})"
    if backend.choice.on_neuron and extracting_graphs():
        return None  # graphs are only being collected, so their results mean nothing
    return next(filter(None, faults), None)


def _compare(backend: Backend, kernel: AttentionKernel, call: AttentionCall, demand: Demand) -> str | None:
    scoring, dtype = call.scoring, demand.dtype
    row = None if backend.any_shape else demand.row  # the real length matters only where each is compiled
    positions = _sample_positions(scoring, row, kernel.multiple)
    operands, upstream = _sample_operands(call, positions, dtype)
    tables = kernel.unfolded(backend.to_device(kernel.tables(positions, scoring.window)))

    def run(operands: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
        leaves = [each.to(backend.device, copy=True).requires_grad_() for each in operands]
        query, key, value = (each.transpose(1, 2) for each in leaves)
        output = kernel.attend(query, key, value, tables, scoring)
        results = [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(backend.device))]
        backend.end_step()
        return [each.cpu().float() for each in results]

    # One key too many among thousands is lost in rounding. So with equal scores, and a gradient only at the last token
    # of every other record, the values that get a gradient must be exactly those that such a token sees.
    last = (positions == 0).roll(-1, 1) & ((positions == 0).cumsum(1) % 2 == 0)
    reached = run([torch.zeros_like(operands[0]), *operands[1:]], upstream * last[..., None, None])[3]
    found = run(operands, upstream)
    seen = torch.zeros_like(last)
    for (number, token), first in zip(last.nonzero().tolist(), first_keys(positions, scoring.window)[last].tolist()):
        seen[number, first : token + 1] = True
    if not torch.equal((reached.abs() > 1e-9).any(3).any(2), seen):
        return "it does not keep to each record and its window"
    place = backend.device if backend.any_shape else torch.device("cpu")  # where each record would be compiled
    plain = _plain_results(operands, upstream, positions, scoring, place)
    return first_difference(backend, dtype, _RESULTS, found, plain)


def first_difference(
    backend: Backend, dtype: torch.dtype, names: Sequence[str], found: Sequence[Tensor], expected: Sequence[Tensor]
) -> str | None:
    """In words, the first of a kernel's results that is further from the plain one than rounding explains."""
    epsilon = max(torch.finfo(dtype).eps, backend.epsilon("fp32"), _LEAST_EPSILON)
    for name, ours, plain in zip(names, found, expected):
        error, size = ours - plain, plain.square().sum()
        # Rounding is as often up as down, so an error along the right result is held to a stricter bound.
        distance, bias = (error.square().sum() / size).sqrt(), (error * plain).sum().abs() / size
        if not (distance <= 3 * epsilon and bias <= epsilon):
            return f"its {name} differs from the plain computation's by {100 * distance:.2g}%"
    return None


def _sample_positions(scoring: Scoring, row: int | None, multiple: int) -> Tensor:
    """Two rows of records. The first begins with a short one, and then one that outruns the window if that can be."""
    long = _BEYOND_WINDOW + (scoring.window if scoring.window and scoring.window < scoring.longest else 0)
    length = row or min(scoring.longest, long + sum(_LENGTHS))
    length += -length % multiple
    rows = []
    for lengths in ([3, long], []):
        more = itertools.cycle(_LENGTHS)
        while sum(lengths) < length:
            lengths.append(next(more))
        rows.append(torch.cat([torch.arange(each) % scoring.longest for each in lengths])[:length])
    return torch.stack(rows)


def _sample_operands(call: AttentionCall, positions: Tensor, dtype: torch.dtype) -> tuple[list[Tensor], Tensor]:
    """Queries, keys and values, and a gradient for the output. As in a model, tokens come before heads in memory."""
    generator = torch.Generator().manual_seed(0)

    def draw(heads: int, size: int, spread: float = 1.0) -> Tensor:
        return (spread * torch.randn(*positions.shape, heads, size, generator=generator)).to(dtype)

    of_scores = max(1.5, (call.scoring.cap or 0) / 12)  # wide enough for a cap to show
    query = draw(call.heads, call.head_size, of_scores / (call.scoring.scale * call.head_size**0.5))
    operands = [query, draw(call.key_heads, call.head_size), draw(call.key_heads, call.value_size)]
    return operands, draw(call.heads, call.value_size)


def _plain_results(
    operands: Sequence[Tensor], upstream: Tensor, positions: Tensor, scoring: Scoring, device: torch.device
) -> list[Tensor]:
    """The output and the gradients in float32, from each record and each head alone, which takes little memory."""
    plain, heads = PlainAttention(), upstream.shape[2]
    *joined, gradient = (each.flatten(0, 1).to(device, torch.float32) for each in (*operands, upstream))
    results = [torch.zeros_like(each) for each in (gradient, *joined)]
    starts = [*(positions.flatten() == 0).nonzero().flatten().tolist(), positions.numel()]
    for start, stop in itertools.pairwise(starts):
        tables = plain.tables(torch.arange(stop - start, device=device)[None], scoring.window)
        for head in range(heads):
            places = [(slice(start, stop), head * each.shape[1] // heads) for each in results]
            leaves = [each[place].requires_grad_() for each, place in zip(joined, places[1:])]
            query, key, value = (each[None, None] for each in leaves)
            output = plain.attend(query, key, value, tables, scoring)[0, :, 0]
            parts = output.detach(), *torch.autograd.grad(output, leaves, gradient[places[0]])
            for whole, place, part in zip(results, places, parts):
                whole[place] += part
    return [each.unflatten(0, positions.shape).cpu() for each in results]
