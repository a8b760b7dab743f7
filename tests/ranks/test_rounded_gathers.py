"""Under fsdp in bf16 a workload of one's own gathers bf16, and still computes what a plain autocast loop does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hpcddp
from tests import oracle

pytestmark = [pytest.mark.thorough, pytest.mark.ranks(2)]
PENALTIES, SEEN = [], {}


@pytest.fixture
def world():
    with hpcddp.init(backend="cpu") as world:
        yield world


class Block(nn.Module):
    """Only `up`, `down` and the attention's matrices are used as autocast rounds them, and in no other way."""

    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.up, self.penalised, self.router, self.typed, self.in_eval = (nn.Linear(8, 8) for _ in range(5))
        self.down = nn.Parameter(torch.randn(8, 8) / 4)

    def forward(self, x):
        SEEN[self] = {name: each.itemsize for name, each in self.named_parameters() if each.dim() > 1}
        PENALTIES.append(self.penalised.weight.square().sum() * torch.rand(()).ceil())
        with torch.autocast("cpu", enabled=False):
            gate = self.router(x.float()).sigmoid()
        y = self.norm(x)
        y = self.attention(y, y, y, need_weights=False)[0] + self.penalised(y) + self.in_eval(y)
        y = y if self.training else y + self.in_eval.weight[0]
        return x + gate * (self.up(y).tanh() @ self.down.T) + self.typed(y).to(self.typed.weight.dtype).cumsum(1)


def penalised_loss(output, target):
    penalty = sum(PENALTIES)
    PENALTIES.clear()
    return F.mse_loss(output.float(), target) + penalty / 100


class Picky(nn.Linear):
    def forward(self, x):
        assert self.weight.std() > 0.1, "not my weights"
        SEEN[self] = self.weight.dtype
        return super().forward(x)


def split_and_plain(world, make, loss):
    torch.manual_seed(0)
    plain = nn.Sequential(make(), make())
    options = {"loss": loss, "optimizer": oracle.sgd(), "strategy": "fsdp", "precision": "bf16"}
    return hpcddp.parallelize(world, copy.deepcopy(plain), **options), plain


def assert_as_plain(engine, plain, loss):
    """The plain loop takes each rank's batch by itself, so that each product is rounded alike."""
    inputs, target = torch.randn(2, 2, 4, 5, 8, generator=torch.Generator().manual_seed(1))
    engine.forward_backward(inputs[engine.data_rank], target[engine.data_rank])
    engine.step()
    for batch in zip(inputs, target):
        with torch.autocast("cpu", torch.bfloat16):
            mean = loss(plain(batch[0]), batch[1])
        (mean / 2).backward()
    for (name, ours), theirs in zip(engine.model.named_parameters(), plain.parameters()):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad, rtol=1e-6, atol=1e-7, msg=name)
    oracle.sgd()(plain).step()
    plain.zero_grad()
    return inputs[0]


def test_only_what_autocast_would_round_is_gathered_in_bf16(world):
    engine, plain = split_and_plain(world, Block, penalised_loss)
    inputs = assert_as_plain(engine, plain, penalised_loss)
    narrow = {name for name, size in SEEN[engine.model[1]].items() if size == 2}
    assert narrow == {"down", "up.weight", "attention.in_proj_weight", "attention.out_proj.weight"}
    with torch.no_grad():  # as on_step() may call it
        torch.testing.assert_close(engine.model(inputs), plain(inputs))
    PENALTIES.clear()
    assert_as_plain(engine, plain, penalised_loss)


def test_torch_s_own_layers_train_and_evaluate(world):
    engine, plain = split_and_plain(
        world, lambda: nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), F.mse_loss
    )
    inputs = assert_as_plain(engine, plain, F.mse_loss)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = F.mse_loss(plain.eval()(inputs), inputs).item()
    assert engine.evaluate([(inputs, inputs)])["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_block_that_cannot_be_tried_keeps_its_type_and_says_so(world, caplog):
    engine, plain = split_and_plain(world, lambda: nn.Sequential(Picky(8, 8)), F.mse_loss)
    assert_as_plain(engine, plain, F.mse_loss)
    assert SEEN[engine.model[0][0]] == torch.float32
    assert world.rank or caplog.text.count("could not be tried (AssertionError: not my weights") == 1


def test_backward_keeps_no_copy_of_a_weight(world):
    engine, _ = split_and_plain(world, lambda: nn.Sequential(nn.Linear(64, 64), nn.Tanh()), F.mse_loss)
    kept, held = [], []
    engine.model.register_forward_hook(lambda *_: held.extend(each.untyped_storage().nbytes() for each in kept))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        engine.forward_backward(torch.randn(2, 64), torch.randn(2, 64))
    assert any(each.shape == (64, 64) for each in kept) and max(held) < 64 * 64
