"""`hpcddp plan`, against what plain PyTorch really holds."""

import functools
import itertools
import shlex
import subprocess
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from hpcddp.cli import main
from hpcddp.cli.launched import options_from
from hpcddp.cli.train import make_parser
from hpcddp.config.options import Options
from hpcddp.config.settings import EngineConfig
from hpcddp.data.batches import IndexedDataset
from hpcddp.planning.choices import keeps_fixed, layout_of
from hpcddp.planning.machine import describe_machine
from hpcddp.training.auto_layout import plan_workload
from hpcddp.training.run_plan import build_optimizer
from hpcddp.workloads.gpt import Gpt
from hpcddp.workloads.mlp import Mlp
from tests.launching import ROOT

HERE = "tests.unit.test_plan"
BATCH = 8


@functools.cache
def offsets(width):
    return torch.arange(width) / width


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x + offsets(self.in_features))


@dataclass
class Small:
    note: str = ""

    def model(self):
        return nn.Sequential(Shifted(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def dataset(self):
        return [(torch.ones(4), torch.ones(1))] * 4

    def loss(self, output, target):
        self.last = output
        return nn.functional.mse_loss(output, target)


@dataclass
class ReadsValues(Small):
    def loss(self, output, target):
        return output.sum() * (2 if output.sum().item() > 0 else 1)


@pytest.fixture
def gpt():
    return Gpt(str(ROOT / "README.md"), context=32, width=64, depth=4, heads=8)


def plan_of(workload, ranks=1, memory=1 << 40, instance="cpu", **options):
    options = Options(**{"strategy": "auto", "optimizer": "adamw", "checkpoint_every": "off"} | options)
    samples = functools.partial(IndexedDataset, workload.dataset(), None, 0, "dataset")
    return plan_workload(describe_machine(instance, 1, ranks, "auto", memory), options, workload, samples, BATCH)


def memory_of(workload, ranks=1, **options):
    return plan_of(workload, ranks, **options).fitting[0].memory


def real_step(workload, options):
    """The bytes of weights, gradients, optimizer state and tensors kept for backward, and the largest of the last."""
    model = workload.model()
    optimizer, kept = build_optimizer(options, workload, model), {}
    inputs, target = torch.utils.data.default_collate([workload.dataset()[index] for index in range(BATCH)])

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    autocast = torch.autocast("cpu", torch.bfloat16, enabled=options.precision == "bf16")
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), autocast:
        loss = workload.loss(model(inputs), target)
    loss.backward()
    optimizer.step()
    weights = list(model.parameters())
    saved = [size for address, size in kept.items() if address not in {weight.data_ptr() for weight in weights}]
    state = sum(value.nbytes for entry in optimizer.state.values() for value in entry.values() if value.dim())
    return sum(weight.nbytes for weight in weights), sum(weight.grad.nbytes for weight in weights), state, saved


@pytest.mark.parametrize(
    "options",
    [{"optimizer": "adamw"}, {"optimizer": "sgd", "momentum": 0.9, "precision": "bf16"}, {"optimizer": "sgd"}],
)
def test_one_rank_holds_what_plain_pytorch_does(gpt, options):
    memory = memory_of(gpt, **options)
    *exact, saved = real_step(gpt, Options(**options))
    assert [memory.weights, memory.gradients, memory.optimizer] == exact
    assert sum(saved) + max(saved) <= memory.activations <= sum(saved) + 3 * max(saved)


@pytest.mark.thorough
def test_each_way_of_splitting_divides_its_own_part(gpt):
    whole = memory_of(gpt)
    zero, fsdp = (memory_of(gpt, 4, strategy=strategy) for strategy in ("zero1", "fsdp"))
    assert (zero.weights, zero.gradients) == (whole.weights, whole.gradients)
    assert whole.optimizer / 4 <= zero.optimizer < whole.optimizer / 3
    assert (fsdp.weights, fsdp.optimizer) == (whole.weights / 4, whole.optimizer / 4)
    assert zero.activations == pytest.approx(whole.activations / 4, rel=0.01)

    # A block keeps 4 tensors of the model's width between its layers, and 12 inside them.
    tensor = memory_of(gpt, 4, tensor_parallel=4)
    sequence = memory_of(gpt, 4, tensor_parallel=4, sequence_parallel=True)
    assert whole.weights / 4 < tensor.weights < whole.weights / 3
    assert tensor.activations == pytest.approx(whole.activations * (4 + 12 / 4) / 16, rel=0.15)
    assert sequence.activations == pytest.approx(whole.activations / 4, rel=0.2)
    recomputed = memory_of(gpt, 4, tensor_parallel=4, sequence_parallel=True, activation_checkpointing=True)
    assert recomputed.activations < sequence.activations * 0.7
    assert memory_of(gpt, activation_checkpointing=True).activations < whole.activations * 0.55

    one_for_one, gpipe = (
        memory_of(gpt, 2, stages=2, microbatches=8, pipeline_schedule=schedule) for schedule in ("1f1b", "gpipe")
    )
    assert whole.weights / 2 < gpipe.weights < whole.weights * 0.6
    assert one_for_one.activations < gpipe.activations / 3


def test_xla_keeps_a_shard_of_the_weights_beside_the_state(gpt):
    whole, rows = memory_of(gpt), memory_of(gpt, 8, instance="trn1.32xlarge", strategy="zero1")
    assert rows.optimizer == (whole.optimizer + whole.weights) / 8


def test_averaged_weights_count_with_the_optimizers_state(gpt):
    without, averaged = (memory_of(gpt, 4, strategy="fsdp", ema=ema) for ema in (None, 0.9))
    assert averaged.total - without.total == averaged.optimizer - without.optimizer == without.gradients


@pytest.mark.thorough
def test_savings_come_only_as_they_are_needed(gpt):
    def as_memory_shrinks(ranks, **fixed):
        memory = 1 << 40
        while (plan := plan_of(gpt, ranks, memory, strategy="ddp", tensor_parallel=ranks, **fixed)).fitting:
            best = plan.fitting[0]
            assert best.memory.total <= 0.9 * memory
            config, memory = best.config, int(best.memory.total / 0.9) - 2
            kept = config.keep_activations or ("inputs" if config.activation_checkpointing else "all")
            yield config.microbatches, config.sequence_parallel, kept
        assert plan.too_large[0].config == config

    first = [*((count, False, "all") for count in (1, 2, 4, 8)), (8, True, "all")]
    assert list(itertools.islice(as_memory_shrinks(4), 5)) == first
    levels = ["all", "products", "narrow", "attention", "inputs"]
    assert list(as_memory_shrinks(1, microbatches=4)) == [(4, False, kept) for kept in levels]


def test_only_what_runs_and_routes_is_listed(gpt):
    plan = plan_of(gpt, 8, instance="trn1.32xlarge")
    listed = [(layout.config.strategy, layout.mesh.tensor, layout.mesh.stage) for layout in plan.fitting]
    assert listed[:4] == [("ddp", 1, 1), ("zero1", 1, 1), ("zero1", 2, 1), ("ddp", 2, 1)]
    assert listed[-1] == ("fsdp", 1, 1) and "experimental" in plan.fitting[-1].doubt
    assert all(stages == 1 for _, _, stages in listed)
    native = plan_of(gpt, 64, instance="trn2.48xlarge", tensor_parallel=8, stages=1)
    assert not native.fitting and "do not form a ring" in "".join(native.refused)
    assert {layout.mesh.tensor for layout in plan_of(Mlp(), 2).fitting} == {1}


def test_planning_leaves_the_workload_as_it_was():
    offsets.cache_clear()
    workload, before = Small(), torch.get_rng_state()
    assert plan_of(workload).fitting[0].memory.activations
    assert not hasattr(workload, "last") and torch.equal(torch.get_rng_state(), before)
    assert offsets(4).tolist() == [0, 0.25, 0.5, 0.75]


def test_a_recomputed_layer_with_buffers_is_counted():
    assert plan_of(Small(), activation_checkpointing=True).fitting[0].memory.activations


def test_a_saved_layout_serves_only_if_it_has_what_the_user_fixed():
    layout = layout_of(EngineConfig("zero1", microbatches=2))
    for given in ({}, {"stages": 1}, {"tensor_parallel": 1}, {"microbatches": 2}):
        assert keeps_fixed(layout, Options(strategy="auto", **given))
    for given in ({"stages": 2}, {"balance": "1,1"}, {"activation_checkpointing": True}, {"shard_size": 1}):
        assert not keeps_fixed(layout, Options(strategy="auto", **given))


def test_the_sbatch_line_gives_train_the_layout_and_the_users_text(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    note = "a b; $(touch x) 'q'"
    given = ["--workload", f"{HERE}:Small", "--note", note, "--batch-size=2", "--strategy", "auto"]
    assert main(["plan", "--instance", "trn1.32xlarge", "--nodes", "3", *given]) == 0
    line = capsys.readouterr().out.splitlines()[-1]
    shell = subprocess.run(
        ["bash", "-c", f'sbatch() {{ printf "%s\\n" "$@"; }}; {line}'], capture_output=True, text=True
    )
    words = shell.stdout.splitlines()
    assert words[:3] == ["--nodes", "3", "slurm/trn1_2node.sh"]
    parsed, rest = make_parser().parse_known_args(words[3:])
    options = options_from(parsed)
    assert (options.strategy, options.global_batch_size, rest) == ("ddp", 192, ["--note", note])

    assert main(["plan", "--instance", "cpu", "--ranks", "2", *given]) == 0
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert words[-2:] == ["|", "sbatch"] and main(words[3:-2]) == 0
    assert "--ntasks-per-node=2" in capsys.readouterr().out


def test_it_says_what_it_could_not_count_and_what_does_not_fit(capsys):
    assert main(f"plan --instance cpu --ranks 1 --workload {HERE}:ReadsValues --rank-memory 100".split()) == 0
    output = capsys.readouterr().out
    assert "Activations are not counted" in output and "too large before any activations" in output
    assert "no layout fits" in output and "sbatch" not in output


def test_it_recommends_no_layout_whose_activations_are_unknown(capsys):
    assert main(f"plan --instance cpu --ranks 1 --workload {HERE}:ReadsValues".split()) == 0
    output = capsys.readouterr().out
    assert "Layouts that may fit" in output and "no layout is known to fit" in output and "sbatch" not in output


@pytest.mark.parametrize(
    "words, message",
    [
        ("--instance trn9", "use one of trn1.2xlarge"),
        ("--instance p5.4xlarge --ranks 2", "which has 1 GPU;"),
        ("--instance p5.48xlarge --backend xla", "use cuda"),
        ("--instance cpu", "add --ranks"),
        ("--instance cuda --ranks 8", "add --rank-memory"),
        ("--instance cuda --ranks 8 --rank-memory lots", "not a size"),
        ("--instance trn1.32xlarge --nodes 0", "--nodes 0 is too small"),
        ("--instance trn1.32xlarge --nodes 99999999", "more than the 16,384"),
        ("--instance trn1.32xlarge --ranks 4", "runs only 1, 2, 8, 32"),
        ("--instance trn1.2xlarge --nodes 2", "has no EFA"),
        ("--instance trn1.32xlarge --backend cuda", "use xla or neuron"),
        ("--instance trn1.32xlarge --stages 2", "cannot run --stages"),
        ("--instance cpu --ranks 4 --tensor-parallel 3", "does not divide 4 ranks"),
        ("--instance cpu --ranks 4 --tensor-parallel 2", "no plan for tensor parallelism"),
        ("--instance cpu --ranks 4 --stepz 3", "did you mean --steps"),
    ],
)
def test_refusals(words, message, capsys):
    assert main(["plan", *words.split()]) == 2
    assert message in capsys.readouterr().err
