"""Parameter groups and optimizers."""

import torch
from torch import nn, optim

from tests.differential.traits.registry import WIDTH, Apply, Layer, bucket, trait

EPS = 1e-3  # the default would turn the rounding in a gradient that should be zero into a step


@trait("groups", clashes="sparse")
def decay_groups(model):
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    others = [parameter for parameter in model.parameters() if parameter.dim() <= 1]
    return [{"params": others, "weight_decay": 0.0, "lr": 0.03}, {"params": []}, {"params": matrices}]


@trait("groups")
def rate_for_each_parameter(model):
    backwards = list(model.parameters())[::-1]
    return [{"params": [parameter], "lr": 0.04 * 0.9**index} for index, parameter in enumerate(backwards)]


@trait("groups")
def named_parameters(model):
    return list(model.named_parameters())


@trait("groups")
def trainable_parameters_only(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@trait("groups")
def first_layer_not_optimized(model):
    return [parameter for name, parameter in model.named_parameters() if "first" not in name.split(".")]


@trait("optimizer", tags="dense")
def adamw(groups):
    return optim.AdamW(groups, 0.02, eps=EPS, weight_decay=0.3)


@trait("optimizer", tags="dense")
def amsgrad(groups):
    return optim.Adam(groups, 0.02, eps=EPS, amsgrad=True)


@trait("optimizer", tags="dense")
def nadam(groups):
    return optim.NAdam(groups, 0.02, eps=EPS)


@trait("optimizer", tags="dense")
def rmsprop(groups):
    return optim.RMSprop(groups, 0.002, eps=EPS, momentum=0.5, centered=True)


@trait("optimizer", clashes="odd_shapes")
def adagrad(groups):
    """Its constructor makes the state."""
    return optim.Adagrad(groups, 0.05, lr_decay=0.1, initial_accumulator_value=0.1)


@trait("optimizer", refusal="DTensor|slice", tags="dense", clashes="complex odd_shapes")
def adafactor(groups):
    return optim.Adafactor(groups, 0.02, eps=(EPS, EPS))


@trait("optimizer", tags="dense", clashes="complex rate")
def rate_in_a_tensor(groups):
    return optim.SGD(groups, torch.tensor(0.03125), momentum=0.5)


@trait("workload", refusal="sparse", tags="sparse groups optimizer", clashes="dense groups optimizer")
def sparse_adam(workload):
    """Some rows are looked up and masked, so that their gradient is zero and SparseAdam still moves them."""

    def masked(x, table):
        return x + (table(bucket(x, 5)) * (x[:, 0, 1:2] > 0))[:, None]

    workload.makers["sparse_adam"] = lambda: Apply(masked, nn.Embedding(5, WIDTH, sparse=True))
    workload.groups = lambda model: [weight for name, weight in model.named_parameters() if "sparse_adam" in name]
    workload.make_optimizer = lambda groups: optim.SparseAdam(groups, 0.1, eps=EPS)


class OwnOptimizer(optim.Optimizer):
    def __init__(self, groups, lr=0.04, **defaults):
        super().__init__(groups, {"lr": lr, **defaults})

    def with_gradients(self):
        return [(group, weight) for group in self.param_groups for weight in group["params"] if weight.grad is not None]

    @torch.no_grad()
    def step(self, closure=None):
        for group, weight in self.with_gradients():
            self.update(weight, self.state[weight], group["lr"])


@trait("optimizer", refusal="DTensor|slice", tags="dense")
class TrustRatio(OwnOptimizer):
    """Needs each whole tensor's norm, as LARS and LAMB do."""

    def update(self, weight, state, lr):
        weight.sub_(weight.grad * lr * (weight.norm() + 0.1) / (weight.grad.norm() + 0.1))


@trait("optimizer", refusal="DTensor|state", tags="dense")
class StateInContainers(OwnOptimizer):
    def update(self, weight, state, lr):
        state["count"] = state.get("count", 0) + 1
        state["recent"] = [*state.get("recent", [])[-1:], weight.grad.clone()]
        weight.sub_(sum(state["recent"]) * lr / state["count"] ** 0.5)


@trait("optimizer", refusal="across|optimizer", tags="dense")
class LooksAcrossParameters(OwnOptimizer):
    """Keeps a statistic of all gradients in its first group, as Prodigy and D-Adaptation do."""

    @torch.no_grad()
    def step(self, closure=None):
        first = self.param_groups[0]
        size = sum(float(weight.grad.abs().square().sum()) for _, weight in self.with_gradients())
        first["seen"] = first.get("seen", 1.0) + size
        for group, weight in self.with_gradients():
            weight.sub_(weight.grad, alpha=group["lr"] / first["seen"] ** 0.5)


@trait("optimizer", refusal="state_dict|optimizer", tags="dense")
class CountsInAnAttribute(OwnOptimizer):
    count = 0

    def step(self, closure=None):
        self.count += 1
        super().step()

    def update(self, weight, state, lr):
        weight.sub_(weight.grad, alpha=lr / self.count)

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.count = saved["count"]


class Lookahead(OwnOptimizer):
    """Cannot be built again from its defaults."""

    def __init__(self, groups, pull):
        super().__init__(groups)
        self.pulls = [pull]

    def update(self, weight, state, lr):
        slow = state.setdefault("slow", weight.clone())
        weight.sub_(weight.grad, alpha=lr)
        slow.add_(weight - slow, alpha=self.pulls[0])
        weight.add_(slow - weight, alpha=0.25)


@trait("optimizer", refusal="Lookahead", tags="dense")
def required_argument(groups):
    return Lookahead(groups, 0.5)


@trait("optimizer", refusal=r"train\(|eval\(", tags="dense")
class AveragesInEvalMode(OwnOptimizer):
    def __init__(self, groups, lr=0.04, swapped=False):
        super().__init__(groups, lr, swapped=swapped)

    def update(self, weight, state, lr):
        other = state.setdefault("other", weight.clone())
        weight.sub_(weight.grad, alpha=lr)
        other.add_(weight - other, alpha=0.3)

    @torch.no_grad()
    def swap(self, swapped):
        for group in self.param_groups:
            for weight in group["params"] if group["swapped"] != swapped else []:
                if "other" in self.state.get(weight, {}):
                    kept = weight.clone()
                    weight.copy_(self.state[weight]["other"])
                    self.state[weight]["other"] = kept
            group["swapped"] = swapped

    def train(self):
        self.swap(False)

    def eval(self):
        self.swap(True)


@trait("optimizer", refusal="DTensor|constructor", tags="dense")
class DecaysToInitialWeights(OwnOptimizer):
    def __init__(self, groups, lr=0.04):
        super().__init__(groups, lr)
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["initial"] = weight.detach().clone()

    def update(self, weight, state, lr):
        weight.sub_(weight.grad + 3 * (weight - state["initial"]), alpha=lr)


@trait("optimizer", refusal="TwoOptimizers|state of the optimizer", tags="dense", clashes="groups")
class TwoOptimizers(optim.Optimizer):
    """One for matrices and one for the rest, as Muon is used."""

    def __init__(self, weights):
        self.inner = [
            optim.SGD([weight for weight in weights if weight.dim() > 1], 0.05, momentum=0.8),
            optim.Adam([weight for weight in weights if weight.dim() <= 1], 0.02, eps=EPS),
        ]
        super().__init__([group for inner in self.inner for group in inner.param_groups], {})

    def step(self, closure=None):
        for inner in self.inner:
            inner.step()

    def state_dict(self):
        return {"inner": [inner.state_dict() for inner in self.inner]}

    def load_state_dict(self, saved):
        for inner, part in zip(self.inner, saved["inner"]):
            inner.load_state_dict(part)
        self.param_groups = [group for inner in self.inner for group in inner.param_groups]


@trait("workload", tags="groups", clashes="groups")
def rate_marked_on_a_parameter(workload):
    """As state-space models mark theirs."""

    def marked():
        layer = Layer()
        layer.linear.weight.lr = 0.004
        return layer

    workload.makers["marked"] = marked
    workload.groups = lambda model: [
        {"params": [weight], "lr": getattr(weight, "lr", 0.03)} for weight in model.parameters()
    ]


@trait(
    "workload",
    tags="groups",
    clashes="groups rate two_optimizers counts_in_an_attribute looks_across_parameters updated_twice",
)
def groups_in_another_order_on_resume(workload):
    """As when they come from a set."""

    def groups(model):
        ordered = [{"params": [weight], "lr": 0.04 * 0.8**index} for index, weight in enumerate(model.parameters())]
        return ordered[::-1] if workload.resuming else ordered

    workload.groups = groups
