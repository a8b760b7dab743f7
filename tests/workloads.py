"""Small workloads that are awkward on purpose."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.data import ChainDataset, Dataset, TensorDataset, default_collate

from hpcddp.workloads.discriminator import Discriminator
from hpcddp.workloads.gpt import Gpt


def regression(samples, seed, dtype=torch.float32):
    inputs = torch.randn(samples, 7, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs.to(dtype), (3 * inputs[:, :3].sin() + inputs[:, 3:6]).to(dtype))


def block(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh())


@dataclass
class Odd:
    """No size divides by 2, 3 or 4."""

    double: bool = False
    frozen: bool = False

    def model(self):
        model = nn.Sequential(
            block(7, 13), block(13, 11), block(11, 5), nn.Linear(5, 5), nn.ReLU(True), nn.Linear(5, 3)
        )
        model[0].requires_grad_(not self.frozen)
        return model.double() if self.double else model

    def dataset(self):
        return regression(101, 0, torch.float64 if self.double else torch.float32)

    def eval_dataset(self):
        return regression(23, 1, torch.float64 if self.double else torch.float32)

    def loss(self, output, target):
        return F.mse_loss(output, target)

    def metrics(self, output, target):
        return {"error": (output - target).abs().mean()}


@dataclass
class Grouped(Odd):
    """Its own optimizer, with two groups and state that exists before the first step."""

    def optimizer(self, model, lr):
        weights = [each for each in model.parameters() if each.dim() > 1]
        biases = [each for each in model.parameters() if each.dim() == 1]
        groups = [{"params": weights, "weight_decay": 0.1}, {"params": biases, "lr": 0.003}]
        return torch.optim.Adagrad(groups, lr=lr or 0.01, initial_accumulator_value=0.1)


@dataclass
class OwnKernel(Odd):
    """Its optimizer calls an operation that has no rule for sharded tensors."""

    def optimizer(self, model, lr):
        halve = torch.library.custom_op("tests::halve", lambda x: x / 2, mutates_args=(), schema="(Tensor x) -> Tensor")
        halve.register_fake(torch.empty_like)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        optimizer.register_step_post_hook(lambda *_: halve(model[3].weight.grad))
        return optimizer


class Spare(nn.Module):
    """Has a parameter that nothing uses, a scalar one, and one that only some batches use."""

    def __init__(self, routed):
        super().__init__()
        self.main, self.never, self.rare = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.gain, self.routed = nn.Parameter(torch.tensor(1.5)), routed

    def forward(self, x):
        chosen = (x[:, :1] > 0.25) & self.routed
        return self.gain * self.main(x) + (chosen * self.rare(x) if chosen.any() else 0)


@dataclass
class Unused(Odd):
    routed: bool = True

    def model(self):
        return nn.Sequential(*super().model()[:3], nn.Linear(5, 3), Spare(self.routed))


class AnyType(nn.Linear):
    def forward(self, x):
        return F.linear(x.double(), self.weight.double(), self.bias.double()).float()


@dataclass
class Mixed(Odd):
    """Weights of three types, two of them within one block, and a channels-last convolution."""

    def model(self):
        convolution = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
        image = nn.Sequential(nn.Linear(7, 27), nn.Unflatten(1, (3, 3, 3)), convolution, nn.Flatten(), nn.Tanh())
        doubles = nn.Sequential(AnyType(20, 11).double(), nn.Tanh(), nn.Linear(11, 5))
        frozen = AnyType(5, 5).half().requires_grad_(False)
        return nn.Sequential(image, doubles, frozen, AnyType(5, 5).double(), nn.Linear(5, 3))

    def optimizer(self, model, lr):
        """A fused kernel pairs a weight's elements with its gradient's by their place in memory."""
        return torch.optim.AdamW(model.parameters(), lr=0.003, eps=1e-4, fused=True)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.nothing = nn.LSTM(5, 5, 2, batch_first=True), nn.Parameter(torch.zeros(0))

    def forward(self, x):
        return self.lstm(torch.stack([x, 2 * x], 1))[0][:, -1] + self.nothing.sum()


@dataclass
class SelfReading(Odd):
    """A constructor that reads its weights, a layer that holds weak references to its own, and an empty weight."""

    def model(self):
        orthogonal = nn.utils.parametrizations.orthogonal(nn.Linear(5, 5))
        return nn.Sequential(block(7, 13), block(13, 5), Recurrent(), orthogonal, nn.Linear(5, 3))


@dataclass
class Hooked(Odd):
    """Gradient hooks that scale one weight and mask a row of another."""

    def model(self):
        def mask(parameter):
            parameter.grad[0] = 0

        model = super().model()
        model[1][0].weight.register_hook(lambda gradient: gradient / 10)
        model[5].weight.register_post_accumulate_grad_hook(mask)
        return model


class Shrinking(torch.optim.SGD):
    def __init__(self, params, shrink=0.0, **settings):
        super().__init__(params, **settings)
        self.shrink, self.count = shrink, sum(len(group["params"]) for group in self.param_groups)

    @torch.no_grad()
    def step(self, closure=None):
        parameters = [each for group in self.param_groups for each in group["params"]]
        for index in range(self.count):
            parameters[index].mul_(1 - self.shrink)
        super().step(closure)


@dataclass
class OwnOptimizer(Odd):
    """An optimizer with a setting outside its defaults, and a hook that clamps the weights."""

    clamp: bool = True

    def optimizer(self, model, lr):
        def clamp(*_):
            for parameter in model.parameters():
                parameter.data.clamp_(-0.2, 0.2)

        optimizer = Shrinking(model.parameters(), shrink=0.01, lr=0.01, momentum=0.9)
        if self.clamp:
            optimizer.register_step_post_hook(clamp)
        return optimizer


@dataclass
class Derived(Odd):
    """Layers that compute their weight before each call, with buffers made from it."""

    def model(self):
        model = super().model()
        prune.random_unstructured(model[0][0], "weight", 0.5)
        nn.utils.spectral_norm(model[1][0])
        nn.utils.parametrizations.spectral_norm(model[3])
        return model


class Insistent(torch.optim.SGD):
    def __init__(self, params, rate):
        super().__init__(params, lr=rate)


@dataclass
class Fragile(Odd):
    """Each kind trains in one process, and holds something that some strategy cannot keep."""

    kind: str = ""

    def model(self):
        model = nn.Sequential(block(7, 5), block(5, 5), block(5, 5), nn.Linear(5, 3))
        weight = model[1][0].weight
        if self.kind == "memory":
            model[2][0].weight = nn.Parameter(weight.t())
        elif self.kind == "hook":
            model.register_forward_hook(lambda module, inputs, output: 2 * output)
        elif self.kind == "view":
            model[2].transposed = weight.t()
        elif self.kind == "borrowed":
            model[3].register_forward_pre_hook(lambda module, inputs: inputs[0] @ model[1][0].weight)
        return model

    def optimizer(self, model, lr):
        return Insistent(model.parameters(), 0.01)


@dataclass
class DoubleGpt(Gpt):
    def model(self):
        return super().model().double()


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 6)

    def forward(self, tokens, mask):
        return {"hidden": self.table(tokens), "mask": mask, "tokens": tokens}


class Mix(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, state):
        return {**state, "hidden": self.linear(state["hidden"]).tanh() * state["mask"][..., None]}


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 11)

    def forward(self, state):
        return self.linear(state["hidden"]) + F.one_hot(state["tokens"], 11)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mixes, self.head = Embed(), nn.ModuleList([Mix(), Mix()]), Head()

    def forward(self, tokens, mask):
        return self.head(self.mixes[1](self.mixes[0](self.embed(tokens, mask))))


@dataclass
class Padded:
    """Sequences of unequal length, dict inputs, and masks and indices that cross stages."""

    mean: bool = False

    def model(self):
        return Tagger()

    def layers(self, model):
        return [model.embed, *model.mixes, model.head]

    def dataset(self):
        rng = np.random.RandomState(0)
        rows = [torch.from_numpy(rng.randint(11, size=rng.choice([1, 2, 9]))) for _ in range(61)]
        return [(row, (row * 3 + 1) % 11) for row in rows]

    eval_dataset = dataset

    def collate(self, items):
        tokens = nn.utils.rnn.pad_sequence([row for row, _ in items], batch_first=True)
        target = nn.utils.rnn.pad_sequence([tags for _, tags in items], batch_first=True, padding_value=-100)
        return {"tokens": tokens, "mask": target >= 0}, target

    def loss(self, output, target):
        total = F.cross_entropy(output.flatten(0, 1), target.flatten(), reduction="sum")
        return total / (target >= 0).sum() if self.mean else (total, (target >= 0).sum())


class Augmented(Dataset):
    def __init__(self):
        self.plain = regression(101, 0)

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        inputs, target = self.plain[index]
        return inputs + 0.1 * (torch.randn(7) + random.random() + float(np.random.rand())), target


@dataclass
class Noisy(Odd):
    """Dropout, batch statistics, and augmentation from all three generators."""

    def model(self):
        def layer(inputs, outputs):
            return nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.Tanh(), nn.Dropout(0.2))

        return nn.Sequential(layer(7, 13), layer(13, 11), layer(11, 5), nn.Linear(5, 3))

    def dataset(self):
        return Augmented()


@dataclass
class Poisoned(Odd):
    """Sample 17 holds a NaN, or a value that the model turns into one."""

    where: str = "input"

    def dataset(self):
        data = super().dataset()
        data.tensors[0][17, 0] = float("nan") if self.where == "input" else -1e6
        return data

    def model(self):
        return nn.Sequential(Root(), *super().model())


class Root(nn.Module):
    def forward(self, x):
        return (x + 100).sqrt() - 10


@dataclass
class Huge(Odd):
    """Five terabytes of weights."""

    def model(self):
        return nn.Sequential(*(nn.Linear(1 << 15, 1 << 15) for _ in range(1200)))


@dataclass
class Unsplittable(Odd):
    def model(self):
        return Spare(False)


@dataclass
class Shallow(Odd):
    def model(self):
        return nn.Sequential(nn.Linear(7, 3))


@dataclass
class Streaming(Odd):
    def dataset(self):
        return ChainDataset([])


@dataclass
class DoubleDiscriminator(Discriminator):
    def model(self):
        return super().model().double()

    def collate(self, items):
        return [each.double() for each in default_collate(items)]
