"""A model with places at which a test can make one rank's arithmetic go wrong, as a faulty device's would."""

import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate

import hpcddp
from hpcddp.tensors.digests import host_digest
from hpcddp.training.run_plan import RunPlan

WIDTH = 8


class Device:
    """What this process's device does with each tensor that passes a `Place`. `go_wrong(phase, call, tensor)` may
    write to it; `call` counts the step's tensors of that phase, those of its repeats last."""

    current = None

    def __init__(self, monkeypatch, go_wrong=lambda phase, call, tensor: None, notes_gradients=True):
        self.go_wrong, self.engine = go_wrong, None
        self.calls, self.own_calls = Counter(), Counter()
        self.gradients = defaultdict(list)  # digests by step, of the first time that it was taken
        self._taken, self._first_time = set(), False
        build = getattr(RunPlan.build_engine, "plain", RunPlan.build_engine)

        def build_engine(*args):
            self.engine = build(*args)
            self.engine.add_hook(self)
            if notes_gradients:
                self.engine.parallel.hook_gradients(self._note)
            return self.engine

        build_engine.plain = build
        monkeypatch.setattr(RunPlan, "build_engine", build_engine)
        monkeypatch.setattr(Device, "current", self)

    @property
    def step(self):
        return self.engine.steps + 1

    def __getattr__(self, event):
        return lambda: None  # the engine's other calls of a hook

    def before_step(self):
        self.calls, self.own_calls = Counter(), Counter()
        self._first_time = self.step not in self._taken
        self._taken.add(self.step)

    def _note(self, name, parameter, gradient):
        if self._first_time and not self.engine.passes.repeating:
            self.gradients[self.step].append(host_digest(gradient))

    def compute(self, phase, tensor):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        self.go_wrong(phase, self.calls[phase], tensor)
        self.calls[phase] += 1
        self.own_calls[phase] += not self.engine.passes.repeating
        return tensor


class _Passing(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return Device.current.compute("forward", tensor)

    @staticmethod
    def backward(context, gradient):
        return Device.current.compute("backward", gradient)


class Place(nn.Module):
    def forward(self, tensor):
        return _Passing.apply(tensor) if self.training else tensor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.before, self.after = nn.LayerNorm(WIDTH), Place(), Place()
        layers = {"widen": nn.Linear(WIDTH, 2 * WIDTH), "inside": Place(), "bend": nn.Tanh(), "drop": nn.Dropout(0.1)}
        self.mlp = nn.Sequential(OrderedDict(layers, narrow=nn.Linear(2 * WIDTH, WIDTH)))

    def forward(self, x):
        return self.after(x + self.mlp(self.before(self.norm(x))))


@dataclass
class Shaky:
    def model(self):
        return nn.Sequential(Block(), Block(), Block(), Block())

    def tensor_plan(self, model):
        return {"*.mlp.widen": "colwise", "*.mlp.narrow": "rowwise"}

    def dataset(self):
        x = torch.randn(64, 2, WIDTH, generator=torch.Generator().manual_seed(0))
        return TensorDataset(x, x.sin())

    def loss(self, output, target):
        return F.mse_loss(output, target)


class Restless(nn.Module):
    """Its forward pass reads and changes every kind of state, by its own data, and writes to its input."""

    def __init__(self):
        super().__init__()
        self.norm, self.student = nn.BatchNorm1d(2), nn.Linear(WIDTH, WIDTH)
        self.teacher = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.ones = torch.ones(1).expand(WIDTH)
        self.generator, self.history = torch.Generator().manual_seed(3), {"sizes": deque([1.0], maxlen=3)}

    def forward(self, x):
        x.mul_(0.9)
        self.teacher.weight.data.lerp_(self.student.weight.data, 0.3)
        self.mean.lerp_(x.detach().mean((0, 1)), 0.5)
        self.history["sizes"].append(x.std().item())
        noise = torch.rand(WIDTH, generator=self.generator) + random.random() + np.random.rand()
        hidden = self.norm(self.student(x - self.mean)) * np.mean(self.history["sizes"])
        return hidden + noise * self.ones + self.teacher(x)


class Note:
    """Something in a batch that pickle refuses."""

    def __init__(self):
        self.lock = threading.Lock()


@dataclass
class Awkward(Shaky):
    kind: str = ""

    def __post_init__(self):
        self.average = 1.0

    def model(self):
        first = [Restless()] if self.kind == "state" else []
        return nn.Sequential(*first, *super().model())

    def collate(self, items):
        x, target = default_collate(items)
        return x, ((target, Note()) if self.kind == "unsendable" else target)

    def loss(self, output, target):
        target = target[0] if self.kind == "unsendable" else target
        if self.kind == "gathered":
            output = output * hpcddp.all_gather(output).std()
        if self.kind == "summed":
            total = output.detach().square().mean()
            dist.all_reduce(total)
            output = output / total
        loss = F.mse_loss(output * (1 + dist.get_rank() * (self.kind == "by_rank")), target)
        if self.kind == "state":
            self.average = (self.average + loss.item()) / 2
        return loss / self.average


def flip(tensor, bit, index=0):
    flat = tensor.view(-1).view(torch.int32)
    flat[index % len(flat)] ^= 1 << bit if bit < 31 else -(1 << 31)


@dataclass(frozen=True)
class Fault:
    """One flipped bit, in one tensor of one rank's own passes."""

    rank: int
    phase: str
    call: int
    bit: int
    index: int

    @classmethod
    def drawn(cls, seed, calls_by_rank):
        """Half of them are in the last four bits."""
        draw = random.Random(seed)
        rank, phase = draw.randrange(len(calls_by_rank)), draw.choice(["forward", "backward"])
        bit = draw.randrange(draw.choice([4, 32]))
        return cls(rank, phase, draw.randrange(calls_by_rank[rank][phase]), bit, draw.randrange(1000))
