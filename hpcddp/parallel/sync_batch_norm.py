"""SyncBatchNorm on every backend. torch's own runs only on accelerators, and over all ranks, not the data ranks."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hpcddp.compat import BatchNorm
from hpcddp.errors import UsageError
from hpcddp.parallel.data_ranks import DataRanks


def synchronise(model: nn.Module) -> None:
    """Give each SyncBatchNorm hpcddp's forward pass. One with a process group of its own stays torch's."""
    for module in model.modules():
        kind = type(module)
        if isinstance(module, SyncBatchNorm) or not isinstance(module, nn.SyncBatchNorm):
            continue
        if module.process_group in (None, dist.group.WORLD):
            module.process_group = None  # which could not be copied
            # A subclass keeps its forward(), whose super() then leads here.
            module.__class__ = (
                SyncBatchNorm if kind is nn.SyncBatchNorm else type(kind.__name__, (kind, SyncBatchNorm), {})
            )


def check_own_groups(model: nn.Module) -> None:
    """Call on the CPU, where torch has no kernels for those that `synchronise` has left."""
    for path, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm) and module.training and module.process_group is not None:
            raise UsageError(
                f"{path or 'the model'} is a SyncBatchNorm with a process group of its own, which torch cannot train "
                "on this backend. Leave out process_group, and it spans the data ranks."
            )


class SyncBatchNorm(nn.SyncBatchNorm):
    """One process's BatchNorm on the global batch, however unequal the ranks' parts are."""

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        ranks = DataRanks.meant()
        ranks.normalised |= self.training
        if ranks.group is None or (not self.training and self.running_mean is None):
            return BatchNorm.forward(self, input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        shape = (-1, *[1] * (x.dim() - 2))
        mean, variance = self._statistics(x, ranks) if self.training else (self.running_mean, self.running_var)
        assert mean is not None and variance is not None
        scale = (variance.to(x.dtype) + self.eps).rsqrt()
        y = (x - mean.view(shape)) * (scale if self.weight is None else scale * self.weight).view(shape)
        return (y if self.bias is None else y + self.bias.view(shape)).to(input.dtype)

    def _statistics(self, x: Tensor, ranks: DataRanks) -> tuple[Tensor, Tensor]:
        """Ranks exchange means and squared deviations, which unlike sums of squares lose no digits."""
        ranks.require_whole_batch("SyncBatchNorm")
        assert ranks.group is not None
        if x.dim() < 2 or x.shape[1] != self.num_features:
            raise UsageError(
                f"a SyncBatchNorm of {self.num_features} features was given the shape {tuple(x.shape)}; its input "
                "must have them in the second dimension."
            )
        others, count = [0, *range(2, x.dim())], x.numel() // x.shape[1]
        if count == ranks.group.size == 1:
            raise UsageError("a SyncBatchNorm was given one value for each feature; use a larger batch.")
        own_mean = x.sum(others, keepdim=True) / max(count, 1)
        squares = (x - own_mean).square().sum(others)
        own = torch.stack([torch.full_like(squares, count), own_mean.flatten(), squares])
        counts, means, deviations = ranks.gather(own[None], alike=True).unbind(1)
        counts = counts.detach()
        total = counts.sum(0)
        mean = (counts * means).sum(0) / total
        squares = (deviations + counts * (means - mean).square()).sum(0)
        if self.track_running_stats:
            self._track(mean.detach(), squares.detach() / (total - 1))
        return mean, squares / total

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        momentum = 1 / self.num_batches_tracked.to(mean.dtype) if self.momentum is None else self.momentum
        for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
            if running is not None:
                running.copy_((1 - momentum) * running + momentum * latest)
