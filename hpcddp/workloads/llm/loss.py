"""An output layer and its softmax in one, a chunk of positions at a time, so that the logits never exist whole."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpcddp.data.token_rows import IGNORED
from hpcddp.parallel.compiler import Compiled, Compiler
from hpcddp.parallel.tensor.collectives import copy_to_slices
from hpcddp.parallel.tensor.vocabulary import Vocabulary
from hpcddp.tensors.nested import map_leaves
from hpcddp.tensors.precision import Precision

# A chunk has as many positions as the model is wide, so that its logits are as large as the layer's weight. With
# fewer than these, the products would wait for memory.
LEAST_CHUNK = {"cpu": 256, "other": 2048}
Operands = tuple[Tensor, Tensor, Tensor | None]  # hidden states, and the layer's weight and bias; or their gradients
_OfChunk = tuple[Tensor, Any, Any]  # the losses, and given slopes the gradients of the layer's result and bias


def count_chunks(hidden: Tensor) -> int:
    """How many chunks these hidden states, with a row for each position, are best cut into."""
    return max(1, -(-len(hidden) // max(hidden.shape[1], LEAST_CHUNK["cpu" if hidden.is_cpu else "other"])))


class Shaping(NamedTuple):
    """What a model does to its output layer's result to get its logits."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        logits = raw if self.scale == 1 else raw * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def in_place(self, raw: Tensor) -> Tensor | None:
        """Turns `raw` into the logits, and gives the cap's derivative if there is a cap."""
        if self.scale != 1:
            raw.mul_(self.scale)
        if self.cap is None:
            return None
        slope = raw.div_(self.cap).tanh_().square().neg_().add_(1)
        raw.mul_(self.cap)
        return slope


@dataclass(frozen=True)
class ChunkedLoss:
    """Computes with a linear output layer's weight and bias, or under tensor parallelism with this rank's slices."""

    vocabulary: Vocabulary
    shaping: Shaping
    precision: Precision
    compiler: Compiler | None = None
    _compiled: dict[tuple[bool, bool], Compiled] = field(default_factory=dict)  # by the form of its arguments

    def cross_entropy(self, operands: Operands, target: Tensor, chunks: int) -> Tensor:
        """The summed loss. Its gradients are computed while each chunk is at hand, so no product is made twice."""
        job = _Job(self, target, chunks, torch.is_grad_enabled() or self._on_trial)
        total: Tensor = _CrossEntropy.apply(*self._entering(operands, target), job)
        return total

    def log_probs(self, operands: Operands, target: Tensor, chunks: int) -> tuple[Tensor, Tensor]:
        """At each position, the target's log-probability and the vocabulary's mean one, or 0 if it is not trained.

        Any function of them may follow, so backward has to compute the logits again.
        """
        job = _Job(self, target, chunks, torch.is_grad_enabled())
        if self._on_trial:  # whose pass has no backward
            with torch.autocast(target.device.type, enabled=False):
                job.backward(operands, (False,) * 3, torch.rand(2, len(target), device=target.device))
        both: tuple[Tensor, Tensor] = _LogProbs.apply(*self._entering(operands, target), job)
        return both

    @property
    def _on_trial(self) -> bool:
        return self.compiler is not None and self.compiler.trial is not None

    def after_product(self, raw: Tensor, target: Tensor, slopes: "_Slopes | None", means: bool) -> "_OfChunk":
        """Compiled, this reads the layer's result twice and writes it once, and no float32 logits are stored."""
        if self.compiler is None or len(raw) < 2:  # so few rows would need graphs of their own
            return self._after_product(raw, target, slopes, means)
        form = slopes is None, means
        if form not in self._compiled:
            lengths = 0 if self.compiler.backend.any_shape else None
            self._compiled[form] = Compiled(self.compiler, self._after_product, "the loss", lengths=lengths)
        results: _OfChunk = self._compiled[form](raw, *map_leaves(Tensor.clone, (target, slopes)), means)  # no views
        return results

    def _after_product(self, raw: Tensor, target: Tensor, slopes: "_Slopes | None", means: bool) -> "_OfChunk":
        logits = raw.to(torch.promote_types(raw.dtype, torch.float32))
        losses = self.of_chunk(logits, target, slopes, means)
        if slopes is None:
            return losses, None, None
        return losses, raw if raw is logits else raw.copy_(logits), logits.sum(0) if slopes.for_bias else None

    def _entering(self, operands: Operands, target: Tensor) -> Operands:
        self.vocabulary.check(target, IGNORED)
        (hidden, weight, bias), group = operands, self.vocabulary.group
        return copy_to_slices(hidden, group) if group.size > 1 else hidden, weight, bias

    def of_chunk(self, logits: Tensor, target: Tensor, slopes: "_Slopes | None", means: bool) -> Tensor:
        """Each row's loss, and with `means` its mean loss over the vocabulary in a second column.

        `slopes` are the gradients of those columns. Given them, it leaves that of the layer's result in `logits`.
        """
        vocabulary, counted = self.vocabulary, (target != IGNORED).unsqueeze(1)
        of_cap, padding = self.shaping.in_place(logits), vocabulary.padding
        if means:
            totals = (logits if padding is None else logits.masked_fill_(padding, 0)).sum(1, keepdim=True)
            vocabulary.group.all_reduce([totals])
        losses, softmax = vocabulary.cross_entropy(logits, target)
        losses = losses.unsqueeze(1)
        if means:
            losses = torch.cat([losses, softmax.largest + softmax.sums.log() - totals / vocabulary.size], 1)
        if slopes is not None:
            weights = counted.to(logits.dtype) * self.shaping.scale
            of_target = weights * slopes.of_losses
            of_mean = None if slopes.of_means is None else weights * slopes.of_means
            softmax.gradient(of_target if of_mean is None else of_target + of_mean, of_target, in_place=True)
            if of_mean is not None:
                logits.sub_(of_mean / vocabulary.size)
                if padding is not None:
                    logits.masked_fill_(padding, 0)
            if of_cap is not None:
                logits.mul_(of_cap)
        return losses.masked_fill(~counted, 0)


class _Slopes(NamedTuple):
    of_losses: Tensor | float
    of_means: Tensor | None = None
    for_bias: bool = False


class _Job(NamedTuple):
    loss: ChunkedLoss
    target: Tensor
    chunks: int
    training: bool

    def run(
        self, operands: Operands, wanted: Any = (False,) * 3, slopes: list[_Slopes] | None = None, means: bool = False
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """Each chunk's losses, and the gradients of those operands that are `wanted`, given each chunk's slopes."""
        (hidden, weight, bias), (of_hidden, of_weight, of_bias), precision = operands, wanted, self.loss.precision
        dtype = precision.compute if precision.mixed else weight.dtype
        summed = torch.promote_types(weight.dtype, precision.reduce)
        table, offsets = weight.to(dtype), None if bias is None else bias.to(dtype)
        losses, hidden_gradients, weight_gradient, bias_gradient = [], [], None, None
        for number, (rows, target) in enumerate(
            zip(hidden.to(dtype).chunk(self.chunks), self.target.chunk(self.chunks))
        ):
            own = slopes[number]._replace(for_bias=bias is not None) if slopes else None
            of_rows, logits, sums = self.loss.after_product(
                nn.functional.linear(rows, table, offsets), target, own, means
            )
            losses.append(of_rows)
            if of_bias:
                bias_gradient = sums if bias_gradient is None else bias_gradient + sums
            if of_hidden:
                hidden_gradients.append(logits @ table)
            if of_weight and weight_gradient is None:
                weight_gradient = (logits.T @ rows).to(summed)
            elif weight_gradient is not None and summed == dtype:
                weight_gradient.addmm_(logits.T, rows)
            elif weight_gradient is not None:
                weight_gradient += logits.T @ rows
            del logits  # before the next are made
        return losses, [
            torch.cat(hidden_gradients).to(hidden.dtype) if of_hidden else None,
            weight_gradient,
            bias_gradient,
        ]

    def backward(self, operands: Operands, wanted: Any, gradients: Any) -> list[Tensor | None]:
        """The operands' gradients, given those of both kinds of log-probability."""
        chunks = ((-each).unsqueeze(1).chunk(self.chunks) for each in gradients)
        return self.run(operands, wanted, list(map(_Slopes, *chunks)))[1]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, job: _Job) -> Tensor:
        wanted = [job.training and needed for needed in ctx.needs_input_grad[:3]]
        slopes = [_Slopes(1.0)] * job.chunks if job.training else None
        losses, ctx.gradients = job.run((hidden, weight, bias), wanted, slopes)
        return sum((each.sum() for each in losses[1:]), losses[0].sum())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        own = ctx.gradients
        del ctx.gradients  # so that autograd takes them without a copy, and a second backward pass fails
        return *(None if each is None else each.mul_(gradients[0]) for each in own), None


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, job: _Job) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.job, losses = job, torch.cat(job.run((hidden, weight, bias), means=True)[0])
        return -losses[:, 0], -losses[:, 1]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return *ctx.job.backward(ctx.saved_tensors, ctx.needs_input_grad[:3], gradients), None
