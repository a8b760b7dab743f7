"""Choosing among a backend's expert kernels: the first that agrees with the plain computation on every rank."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hpcddp.backends.attention_trial import first_difference, first_fault
from hpcddp.backends.base import Backend
from hpcddp.backends.experts import Blocks, ByExpert, ExpertKernel, ExpertsDemand, GroupedMm, mix
from hpcddp.errors import UsageError
from hpcddp.launch.logs import log

_TOKENS = 333
_SIDE = 64  # a longer side is cut by a multiple of this, which keeps its alignment
_RESULTS = ("output", "gradient of the tokens", "gradient of the routing weights", "gradient of the matrices")


def expert_kernels(backend: Backend) -> list[ExpertKernel]:
    """Those that may suit a backend, the best first."""
    return [GroupedMm(), ByExpert()] if backend.any_shape else [Blocks()]


def choose_expert_kernel(backend: Backend, demands: Sequence[ExpertsDemand]) -> tuple[ExpertKernel, dict[str, str]]:
    """The kernel to use, and why not those that the backend prefers to it. Every rank must call it."""
    reasons: dict[str, str] = {}
    for kernel in expert_kernels(backend):
        reason = next(filter(None, map(kernel.why_unsuited, demands)), None)
        if not reason and backend.has_values and (reason := backend.job.first_reason(_try(backend, kernel, demands))):
            log.warning(f"the experts' kernel {kernel.name} is dropped, which costs only speed and memory: {reason}.")
        if not reason:
            return kernel, reasons
        reasons[kernel.name] = reason
    failures = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    raise UsageError(
        f"no kernel computes the experts rightly on this device ({failures}); run `hpcddp doctor` on its host."
    ).on_every_rank()


def _try(backend: Backend, kernel: ExpertKernel, demands: Sequence[ExpertsDemand]) -> str | None:
    return first_fault(backend, lambda: [_compare(backend, kernel, demand) for demand in demands])


def _compare(backend: Backend, kernel: ExpertKernel, demand: ExpertsDemand) -> str | None:
    generator, count = torch.Generator().manual_seed(0), demand.experts
    hidden, width = (min(size, _SIDE + size % _SIDE) for size in demand.sizes)
    picks = min(2, count)
    # The first expert is overrun, and the last gets no token if the others are enough.
    liking = torch.rand(_TOKENS, count, generator=generator)
    liking[:, 0] += 0.5
    liking[:, -1] -= 2
    choices = liking.topk(picks).indices
    shapes = (_TOKENS, hidden), (_TOKENS, picks), (count, width, hidden), (_TOKENS, width)
    *operands, upstream = (torch.randn(shape, generator=generator).to(demand.dtype) for shape in shapes)

    def by_kernel(choices: Tensor, tokens: Tensor, weights: Tensor, matrices: Tensor) -> Tensor:
        rows = kernel.arrange(choices, count)
        return mix(rows, tokens, weights, lambda values, scales: rows.product(values, matrices.mT) * scales)

    def results(function: partial[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        leaves = [each.to(device, dtype, copy=True).requires_grad_() for each in operands]
        output = function(*leaves)
        found = [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(device, dtype))]
        backend.end_step()
        return [each.cpu().float() for each in found]

    ours = results(partial(by_kernel, choices.to(backend.device)), backend.device, demand.dtype)
    plain = results(partial(_plainly, choices), torch.device("cpu"), torch.float32)
    return first_difference(backend, demand.dtype, _RESULTS, ours, plain)


def _plainly(choices: Tensor, tokens: Tensor, weights: Tensor, matrices: Tensor) -> Tensor:
    shares = weights.new_zeros(len(tokens), len(matrices)).scatter(1, choices, weights)
    return torch.einsum("teo,te->to", torch.einsum("ti,eoi->teo", tokens, matrices), shares)
