"""The native backend's guards against known faults of its stack, on CPU tensors. No Neuron package is involved."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hpcddp.backends import neuron
from hpcddp.backends.choice import BackendChoice
from hpcddp.backends.hardware import Hardware
from hpcddp.errors import UsageError
from hpcddp.launch.channel import Channel


@pytest.fixture
def backend(monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend="aot_eager"))
    choice = BackendChoice("neuron", "", Hardware("trn2.3xlarge", 1, 0, 0), on_neuron=True)
    yield neuron.NeuronBackend(SimpleNamespace(channel=Channel()), choice)
    torch.compiler.reset()


def attend(x, dropout):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=dropout)


@pytest.mark.parametrize("block", [partial(F.dropout, p=0.5), partial(attend, dropout=0.5)], ids=["plain", "attention"])
def test_compiling_a_recomputed_block_with_dropout_is_refused(backend, block):
    run = backend.compile(lambda x: backend.recompute(lambda y: block(y), x))
    with pytest.raises(UsageError, match="drop --compile or --activation-checkpointing"):
        run(torch.ones(1, 1, 4, 4, requires_grad=True))


def test_without_dropout_it_compiles_and_gives_plain_gradients(backend):
    def block(x):
        return F.dropout(attend(x, 0.0), 0.0).tanh()

    x = torch.linspace(-1, 1, 16).view(1, 1, 4, 4).requires_grad_()
    output = backend.compile(lambda x: backend.recompute(block, x))(x)
    assert "Compiled" in output.grad_fn.name()
    torch.testing.assert_close(torch.autograd.grad(output.sum(), x), torch.autograd.grad(block(x).sum(), x))


class Forgetful(nn.BatchNorm1d):
    """Counts its batches and keeps no statistics, as SyncBatchNorm does on the native stack."""

    def forward(self, x):
        self.num_batches_tracked += 1
        return F.batch_norm(x, None, None, self.weight, self.bias, training=True)


def test_only_statistics_that_should_have_moved_are_reported(backend, monkeypatch):
    warnings = []
    monkeypatch.setattr(neuron.log, "warning", warnings.append)
    used = {
        "healthy": nn.BatchNorm1d(3),
        "stuck": Forgetful(3),
        "frozen": nn.BatchNorm1d(3).eval(),
        "still": nn.BatchNorm1d(3, momentum=0),
        "untracked": nn.BatchNorm1d(3, track_running_stats=False),
        "instance": nn.InstanceNorm1d(3, track_running_stats=True),
    }
    model = nn.ModuleDict({**used, "unused": nn.BatchNorm1d(3)})
    model["stuck"].running_mean += 2  # as pretrained ones would be
    backend.check_model_state(model)
    for layer in used.values():
        layer(torch.arange(24.0).view(2, 3, 4))
    backend.check_model_state(model)
    assert len(warnings) == 1 and "running statistics of stuck unchanged" in warnings[0]
