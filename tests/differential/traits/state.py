"""Buffers, extra state, and what a forward pass writes."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from tests.differential.traits.registry import WIDTH, Apply, Layer, bucket, linear, trait

WRITES = "writ|in place|changes"


@trait("layers")
class Constants(Layer):
    """Drawn between two layers' weights, so a rank that builds no weights would draw others."""

    def __init__(self):
        super().__init__()
        self.register_buffer("saved", torch.randn(WIDTH))
        self.register_buffer("unsaved", torch.randn(WIDTH), persistent=False)
        self.register_buffer("mask", torch.rand(WIDTH) > 0.3)
        self.register_buffer("absent", None)

    def forward(self, x):
        return super().forward(x + self.saved * self.mask) + self.unsaved


@trait("layers")
class TensorAttribute(Layer):
    def __init__(self):
        super().__init__()
        self.shift, self.gain = torch.randn(WIDTH), 0.5 + torch.rand(()).item()

    def forward(self, x):
        return super().forward(x * self.gain + self.shift)


@trait("layers")
class DrawnIntoContainers(Layer):
    def __init__(self):
        super().__init__()
        self.order, self.gains = torch.randperm(WIDTH).tolist(), {"first": [torch.rand(WIDTH)]}

    def forward(self, x):
        return super().forward(x[..., self.order] * self.gains["first"][0])


@trait("layers")
def drawn_into_a_closure():
    layer, shift = linear(), torch.randn(WIDTH).numpy()
    return Apply(lambda x, layer: x + layer(x + torch.from_numpy(shift)).tanh(), layer)


@trait("layers")
class ExpandedBuffer(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.rand(1).expand(WIDTH), persistent=False)

    def forward(self, x):
        return super().forward(x * self.gain)


@trait("layers", refusal="sparse")
class SparseBuffer(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("edges", torch.eye(WIDTH).roll(1, 0).to_sparse())

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.edges, x.reshape(-1, WIDTH).t()).t().reshape(x.shape))


@trait("layers")
class CountingBuffer(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls.add_(int(self.training))
        return super().forward(x) * (1 - 0.5 / (1 + int(self.calls)))


@trait("layers", refusal="buffer")
def shared_buffer():
    first, second = CountingBuffer(), CountingBuffer()
    second.calls = first.calls
    return [first, second]


@trait("layers")
class ReplacedBuffer(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.tensor(1.5))

    def forward(self, x):
        if self.training:
            self.temperature = self.temperature * 0.95
        return super().forward(x) / self.temperature


@trait("layers")
class GrowingCache(Layer):
    """As rotary embeddings have: its length is that of the longest input that this process has seen."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(0, 1), persistent=False)

    def forward(self, x):
        if len(self.table) < x.shape[1]:
            self.table = torch.arange(x.shape[1], dtype=x.dtype).cos()[:, None]
        return super().forward(x + self.table[: x.shape[1]])


@trait("layers")
class ExtraTensor(Layer):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1 - 0.5 / (1 + self.calls))

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)


@trait("layers")
class ExtraDictionary(ExtraTensor):
    def get_extra_state(self):
        return {"calls": self.calls, "name": "warm-up", "range": (0.5, None), "seen": [torch.arange(self.calls)]}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@trait("layers", refusal="state_dict")
class RenamedInStateDict(Layer):
    """As a model does that keeps the keys of an earlier version."""

    def __init__(self):
        super().__init__()
        self.register_state_dict_post_hook(lambda _, state, prefix, *rest: rename(state, prefix, "linear.bias", "beta"))
        self.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *rest: rename(state, prefix, "beta", "linear.bias")
        )


def rename(state, prefix, old, new):
    state[prefix + new] = state.pop(prefix + old)


@trait("layers", refusal=WRITES)
class MomentumEncoder(Layer):
    def __init__(self):
        super().__init__()
        self.teacher = linear().requires_grad_(False)

    def follow(self):
        for teacher, student in zip(self.teacher.parameters(), self.linear.parameters()):
            teacher.data.mul_(0.8).add_(student.data, alpha=0.2)

    def forward(self, x):
        if self.training:
            self.follow()
        return super().forward(x) + self.teacher(x).tanh()


@trait("layers", refusal="hook")
class TeacherMovedByStepHook(MomentumEncoder):
    def attach(self, optimizer):
        optimizer.register_step_post_hook(lambda *_: self.follow())

    def forward(self, x):
        return Layer.forward(self, x) + self.teacher(x).tanh()


@trait("layers", refusal=WRITES)
class ClampedInForward(Layer):
    def forward(self, x):
        with torch.no_grad():
            self.linear.weight.clamp_(-0.2, 0.2)
        return super().forward(x)


@trait("layers", refusal=WRITES)
class WeightReplacedInForward(Layer):
    def forward(self, x):
        if self.training:
            self.linear.weight.data = F.normalize(self.linear.weight.data)
        return super().forward(x)


@trait("layers", refusal=WRITES, tags="one_replica")
def embedding_with_max_norm():
    def look_up(x, table):
        return x + table(bucket(x, 7))[:, None]

    return Apply(look_up, nn.Embedding(7, WIDTH, max_norm=1.0))


@trait("layers")
def spectral_norm():
    return parametrizations.spectral_norm(linear())


@trait("layers", tags="one_replica")
class RunningMean(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        result = super().forward(x - self.mean)
        if self.training:
            self.mean.lerp_(x[:, 0].detach().mean(0), 0.5)
        return result


def normalise(x, norm):
    return x + norm(x[:, :1]).tanh()


@trait("layers")
def batch_norm():
    """The plain loop gives it each rank's rows in turn."""
    return Apply(normalise, nn.BatchNorm1d(1))


@trait("layers")
class InfiniteMask(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, 0, -torch.inf, 0]))

    def forward(self, x):
        return x + (super().forward(x) + self.mask).softmax(-1)


@trait("layers")
class BufferMadeAtFirstCall(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("ramp", None, persistent=False)

    def forward(self, x):
        if self.ramp is None:
            self.ramp = torch.linspace(0, 1, WIDTH, dtype=x.dtype)
        return super().forward(x * self.ramp)


@trait("layers", clashes="resume")
class CountingAttribute(Layer):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1 - 0.5 / self.calls if self.training else 1)


@trait("layers", refusal="generator")
class OwnGenerator(Layer):
    """Its noise is the same for every row."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(5)

    def forward(self, x):
        noise = torch.rand(WIDTH, generator=self.generator, dtype=x.dtype) if self.training else 0.5
        return super().forward(x * noise)

    def get_extra_state(self):
        return self.generator.get_state()

    def set_extra_state(self, state):
        self.generator.set_state(state)
