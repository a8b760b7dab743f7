"""The ways in which a script says that its gradients are not a plain mean: communication hooks and local SGD."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hpcddp.attach.living import in_use
from hpcddp.compat import communication_hooks
from hpcddp.launch.job import Job

_EXACT_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
_LOCAL_SGD = "local SGD lets the replicas differ between averagings"


class Averaging:
    """It is asked at each step, since a hook may come after `watch`, and local SGD begins after a warm-up."""

    def __init__(self, job: Job, models: Sequence[nn.Module]) -> None:
        self._job = job
        modules = [module for model in models for module in model.modules()]
        self._wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._has_averager: bool | None = None

    def _hooks(self) -> list[tuple[Any, Any]]:
        return [pair for wrapper in self._wrappers for pair in communication_hooks(wrapper)]

    def why_inexact(self) -> str | None:
        """Why the reduction may rightly give something other than the mean."""
        for hook, _ in self._hooks():
            name = getattr(hook, "__name__", type(hook).__name__)
            if getattr(hook, "__module__", None) != _EXACT_HOOKS or "wrapper" in name:
                return f"the communication hook {name} gives something other than the mean"
        return None

    def why_apart(self) -> str | None:
        """Why the replicas rightly differ from this step on. Every rank must make the first call."""
        warm_ups = [state for _, state in self._hooks() if hasattr(state, "start_localSGD_iter")]
        if warm_ups:
            return _LOCAL_SGD if any(state.iter >= state.start_localSGD_iter for state in warm_ups) else None
        if self._has_averager is None:
            averagers = in_use("torch.distributed.algorithms.model_averaging.averagers", "ModelAverager")
            contexts = in_use("accelerate.local_sgd", "LocalSGD")
            self._has_averager = self._job.channel.any(bool(averagers) or any(context.enabled for context in contexts))
        return _LOCAL_SGD if self._has_averager else None
