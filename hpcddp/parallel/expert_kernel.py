"""Giving a model's experts the kernel that suits this device, and saying which."""

from dataclasses import replace

from hpcddp.backends.experts import ExpertsDemand
from hpcddp.backends.experts_trial import choose_expert_kernel
from hpcddp.launch.logs import log
from hpcddp.parallel.experts import ExpertsForward, find_experts
from hpcddp.parallel.model import ParallelModel
from hpcddp.parallel.routers import Unsorted, find_routers


def compute_experts(model: ParallelModel) -> None:
    """Has the backend's best kernel that is right compute the model's experts. Every rank must call it.

    Call it once the forward pass is chosen, and before the blocks are transformed.
    """
    layers = find_experts(model.module)
    if not layers:
        if find_routers(model.module):
            log.info("the experts run whole, by the model's own code, since they are outside transformers' interface")
            _record(model, "own_code", {})
        return
    forwards = [ExpertsForward.of(experts) for experts in layers.values()]
    demands: dict[ExpertsDemand, None] = {}
    for experts, forward in zip(layers.values(), forwards):
        count, hidden, width = experts.sizes
        width //= model.mesh.tensor if forward.exchange else 1
        dtype = model.precision.compute if model.precision.mixed else experts.base.down_proj.dtype
        demands[ExpertsDemand(count, (hidden, width), dtype, bool(model.config.compile))] = None
    kernel, unused = choose_expert_kernel(model.backend, list(demands))
    for forward in forwards:
        forward.kernel = kernel
    if not model.backend.any_shape:
        choosing = [router.module for router in find_routers(model.module)]
        for module in choosing + [experts.parent for experts in layers.values() if experts.weighs_inputs]:
            module.forward = Unsorted(module.forward).forward
    _record(model, kernel.name, unused)
    parts = [f"the experts run by {kernel.name}", *(f"no {name}, since {reason}" for name, reason in unused.items())]
    if model.mesh.tensor > 1 and not all(forward.exchange for forward in forwards):
        parts.append("they are whole on every tensor rank")
    log.info("; ".join(parts))


def _record(model: ParallelModel, name: str, unused: dict[str, str]) -> None:
    if (kernels := model.forward_pass.kernels) is not None:
        model.forward_pass.kernels = replace(kernels, experts=name, not_used={**kernels.not_used, **unused})
