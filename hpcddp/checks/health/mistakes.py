"""The mistakes that the health check knows."""

from collections.abc import Sequence
from dataclasses import dataclass

# Each mistake's code, its explanation, and what to try.
CAUSES = {
    "gradients_not_cleared": (
        "The gradients are not cleared between steps, so each update applies all the earlier ones again.",
        "Call optimizer.zero_grad() once for each optimizer.step().",
    ),
    "not_in_optimizer": (
        "These parameters get gradients and are in no optimizer, so they never learn.",
        "Build the optimizer after the last change to the model, from all of its parameters. If they are meant to "
        "stay as they are, freeze them with requires_grad_(False), which also saves their gradients.",
    ),
    "never_updated": (
        "The optimizer holds these parameters, and they do not learn.",
        "Look for a layer that was replaced or is not called, a detach() or no_grad() after it, a zero_grad() between "
        "backward and the step, or a rate of 0. If they are meant to stay, freeze them with requires_grad_(False).",
    ),
    "updates_rounded_away": (
        "The weights are kept in 16 bits, where an update below half the gap between two numbers is lost.",
        "Keep the weights in float32, as model.float() or from_pretrained(dtype=torch.float32) does, and compute in "
        "bf16 with autocast or --precision bf16.",
    ),
    "identical_data": (
        "Ranks are training on identical data, so the extra ranks add nothing.",
        "Give each rank its own part, with a DistributedSampler or a data seed that includes the rank.",
    ),
    "identical_dropout": (
        "Ranks draw the same dropout masks, so a global batch has no more different masks than one rank's.",
        "Once the model is built, call torch.manual_seed(seed + rank), with the data rank under tensor parallelism.",
    ),
    "same_order_each_epoch": (
        "A loader that shuffles gives the same batches, in the same order, in each epoch.",
        "Call sampler.set_epoch(epoch) before each epoch, and do not seed its generator again with the same seed.",
    ),
    "tie_undone": (
        "A tie between parameters came undone, as to_empty(), load_state_dict(assign=True), sharding or a move to XLA "
        "can make it, so they now train apart.",
        "Tie them again after that call, and before wrapping the model and building the optimizer.",
    ),
    "router_collapsed": (
        "A router sends nearly every token to the same experts, so the others in its layer hardly learn.",
        "Lower the learning rate, or raise the router's balance loss, which for llm is --router-loss. If the model was "
        "so from the start, look at the router's weights in the base model.",
    ),
    "gradient_outlier": (
        "A gradient far out of line, which the reduction gave to every rank. The evidence is ambiguous: a device that "
        "miscalculated, or corrupt or unscaled data there.",
        "Run again. If it comes back at this step, look at that rank's batch; if not, run `hpcddp doctor` on its host.",
    ),
}


@dataclass(frozen=True)
class Mistake:
    """What becomes a finding."""

    code: str
    evidence: str
    tensors: Sequence[str] = ()
    ranks: Sequence[int] | None = None  # None: those that report it
    step: int | None = None  # None: the one that is being checked
