"""Tensor parallelism under `train`, with every check on. tests/llm has Hugging Face's models."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import hpcddp
from hpcddp.backends.group import Group
from hpcddp.cli import main
from hpcddp.workloads.gpt import Gpt
from tests import oracle, workloads
from tests.launching import metrics_of

HERE = "--workload tests.ranks.test_tensor_parallel"
SGD = "--lr 0.01 --momentum 0.9"


@pytest.fixture
def text(folder, job):
    if job.rank == 0:
        (folder / "text.txt").write_text(" ".join(f"{n} times {n} is {n * n}." for n in range(60)))
    return str(folder / "text.txt")


@pytest.mark.thorough_but("ranks3|--stages")
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("--tensor-parallel 3 --sequence-parallel", marks=pytest.mark.ranks(3)),
        pytest.param("--tensor-parallel 2 --strategy zero1 --microbatches 2", marks=pytest.mark.ranks(4)),
        pytest.param("--tensor-parallel 2 --strategy fsdp --activation-checkpointing", marks=pytest.mark.ranks(4)),
        pytest.param("--tensor-parallel 2 --stages 2 --sequence-parallel", marks=pytest.mark.ranks(4)),
    ],
)
def test_gpt_with_its_fused_weights_and_every_check(command, text, layout):
    flags = f"--workload gpt --data {text} --context 6 --width 12 --heads 6 --global-batch-size 7 {SGD} --clip-norm 0.1"
    result = command(f"{flags} {layout} --steps 3 --audit --reference 2")
    assert {result["checks"][name]["status"] for name in ("replicas", "finite", "reference")} == {"passed"}
    assert command.job.rank or main(["compare", str(command.out)]) == 0
    command(f"{flags} {layout} --steps 5 --resume")
    if command.job.rank == 0:
        workload = Gpt(text, 6, 12, heads=6)
        model, history = oracle.train(workload, 5, 7, oracle.sgd(), clip=(0.1,))
        assert oracle.largest_gap(hpcddp.load_weights(command.out), model) < 1e-6
        last, (tokens, target) = (
            metrics_of(command.out)[-1],
            torch.utils.data.default_collate([*workload.eval_dataset()]),
        )
        assert (last["loss"], last["grad_norm"]) == pytest.approx(history[-1], rel=1e-5)
        assert last["eval"]["loss"] == pytest.approx(workload.loss(model(tokens), target).item(), rel=1e-5)


@pytest.mark.ranks(2)
def test_bf16_and_dropout_keep_the_replicated_weights_equal(command, text):
    flags = f"--workload gpt --data {text} --context 6 --width 12 --heads 2 --dropout 0.2 --precision bf16 {SGD}"
    result = command(f"{flags} --tensor-parallel 2 --sequence-parallel --steps 3 --parity-every 1 --reference 1")
    assert result["checks"]["replicas"]["steps"] == 3 and result["checks"]["reference"]["status"] == "passed"


class GroupedAttention(nn.Module):
    """Four query heads and one key and value head, in one fused weight with a bias."""

    def __init__(self):
        super().__init__()
        self.head_dim, self.num_heads, self.num_key_value_heads = 2, 4, 1
        self.qkv, self.out = nn.Linear(7, 12), nn.Linear(8, 3)

    def forward(self, x):
        heads = self.qkv(torch.stack([x, x.flip(1)], 1)).unflatten(2, (-1, 2)).transpose(1, 2)
        query, key, value = heads.tensor_split([self.num_heads, self.num_heads + self.num_key_value_heads], 1)
        attended = F.scaled_dot_product_attention(query, key, value, enable_gqa=True)
        return self.out(attended.transpose(1, 2).flatten(2)).sum(1)


class Gated(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.gate_up, self.between, self.down = nn.Linear(3, 16), between, nn.Linear(8, 3)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, 1)
        return self.down(self.between(gate) * up)


@dataclass
class Fused(workloads.Odd):
    fault: str = ""

    def model(self):
        between = {"softmax": nn.Softmax(1), "prelu": nn.PReLU()}.get(self.fault, nn.Tanh())
        return nn.Sequential(GroupedAttention(), Gated(between))

    def tensor_plan(self, model):
        plan = {"0.qkv": "packed_colwise", "0.out": "rowwise", "1.gate_up": "packed_colwise", "1.down": "rowwise"}
        return plan | {"pattern": {"1.up": "colwise"}, "style": {"1.down": "diagonal"}}.get(self.fault, {})

    def optimizer(self, model, lr):
        return torch.optim.Adafactor(model.parameters()) if self.fault == "adafactor" else oracle.sgd()(model)


@pytest.mark.thorough
@pytest.mark.ranks(4)
def test_a_key_head_that_is_shared_inside_a_fused_weight(command):
    flags = f"{HERE}:Fused --global-batch-size 6 --clip-norm 0.1 --audit"
    command(f"{flags} --tensor-parallel 4 --steps 2")
    command(f"{flags} --tensor-parallel 2 --strategy fsdp --steps 4 --resume")
    command(f"{flags} --tensor-parallel 2 --strategy zero1 --steps 6 --resume")
    if command.job.rank == 0:
        model, history = oracle.train(Fused(), 6, 6, oracle.sgd(), clip=(0.1,))
        assert oracle.largest_gap(hpcddp.load_weights(command.out), model) < 1e-6
        assert metrics_of(command.out)[-1]["grad_norm"] == pytest.approx(history[-1][1], rel=1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "fault, message",
    [
        ("softmax", "does not compute what it does whole: its output differs"),
        ("prelu", "the gradient of 1.between.weight differs"),
        ("pattern", "tensor_plan has '1.up', which is no module"),
        ("style", "splits 1.down as 'diagonal'"),
        ("adafactor", "each rank holds only a slice"),
    ],
)
def test_a_plan_that_would_compute_something_else_is_refused(command, fault, message):
    command(f"{HERE}:Fused --fault {fault} --tensor-parallel 2", status=2)
    assert command.output.count(message) == 1 and "Traceback" not in command.output
    assert not (command.out / "model.h5").exists()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("option, each_block", [("", 4), ("--sequence-parallel", 8)])
def test_under_bf16_a_blocks_activations_and_gradients_travel_in_bf16(command, text, monkeypatch, option, each_block):
    sent = []

    def noting(collective):
        return lambda group, parts, *args, **kwargs: sent.extend(parts) or collective(group, parts, *args, **kwargs)

    for name in ("all_reduce", "all_gather", "reduce_scatter"):
        monkeypatch.setattr(Group, name, noting(getattr(Group, name)))
    flags = f"--workload gpt --data {text} --context 6 --width 12 --heads 2 --depth 3 --precision bf16 --steps 1"
    command(f"{flags} --tensor-parallel 2 {option} --reference 0 --eval-every 0")
    assert [tensor.dtype for tensor in sent].count(torch.bfloat16) == 3 * each_block


@pytest.mark.thorough
@pytest.mark.ranks(2)
def test_partial_gradients_are_summed_once_a_step(command, text, monkeypatch):
    sent, all_reduce = [], Group.all_reduce

    def noting(group, parts, *args, **kwargs):
        sent.extend(part for part in parts if part.shape == (12,) and group.process_group)  # not the trial's
        all_reduce(group, parts, *args, **kwargs)

    monkeypatch.setattr(Group, "all_reduce", noting)
    flags = f"--workload gpt --data {text} --context 6 --width 12 --heads 2 --depth 3 --steps 1 --microbatches 4"
    command(f"{flags} --tensor-parallel 2 --sequence-parallel --reference 0 --eval-every 0")
    assert len(sent) == 3 * 4  # the weights and biases of each block's two norms
