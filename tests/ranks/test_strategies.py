"""Every strategy against plain single-process PyTorch."""

import json
import math

import h5py
import pytest
import torch

import hpcddp
from hpcddp.cli import main
from hpcddp.tensors.nested import share
from hpcddp.workloads.discriminator import Discriminator
from hpcddp.workloads.gpt import Gpt
from hpcddp.workloads.mlp import Mlp
from hpcddp.workloads.toy import Toy
from tests import oracle, workloads
from tests.launching import metrics_of

STRATEGIES = ["ddp", "zero1", "fsdp", "pipeline"]
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
QUICK = "--checkpoint-every off --parity-every 5"
SGD = "--lr 0.01 --momentum 0.9"


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def assert_matches(command, tolerance, *args, **kwargs):
    """The oracle runs on rank 0 alone."""
    if command.job.rank == 0:
        model, history = oracle.train(*args, **kwargs)
        assert oracle.largest_gap(hpcddp.load_weights(command.out), model) <= tolerance
        last = metrics_of(command.out)[-1]
        assert (last["loss"], last["grad_norm"]) == pytest.approx(history[-1], rel=1e-4)
        if "clip" in kwargs:
            assert all(norm > 1.5 * kwargs["clip"][0] for _, norm in history), "the clipping must bite"
        return model, last
    return None, None


@pytest.fixture
def text(folder, job):
    if job.rank == 0:
        (folder / "text.txt").write_text(" ".join(f"{n} times {n} is {n * n}." for n in range(200)))
    return str(folder / "text.txt")


@pytest.mark.thorough_but("ranks[13]")
@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("workload, transport", [(Mlp, "auto"), (Mlp, "gloo"), (Toy, "auto")])
def test_built_in_workloads(command, workload, transport):
    name = workload.__name__.lower()
    result = command(
        f"--workload {name} --transport {transport} --global-batch-size 13 --steps 20 --momentum 0.9 {QUICK}"
    )
    assert_matches(command, 1e-6, workload(), 20, 13, oracle.sgd(0.001))
    assert result["checks"]["replicas"]["status"] == ("passed" if command.job.size > 1 else "not_applicable")
    assert (result["status"], result["steps"], result["last_verified_step"]) == ("ok", 20, 20)


@pytest.mark.thorough_but("ranks3|fsdp-ranks1")
@pytest.mark.ranks(1, 2, 3, 4)
@every_strategy
def test_momentum_sgd_with_clipping_and_evaluation(command, strategy):
    result = command(
        f"--workload tests.workloads:Odd --strategy {strategy} --global-batch-size 13 --steps 20 {SGD} --clip-norm "
        f"0.15 --audit {QUICK}"
    )
    model, last = assert_matches(command, 1e-5, workloads.Odd(), 20, 13, oracle.sgd(), clip=(0.15,))
    replicated = command.job.size > 1 and strategy in ("ddp", "zero1")
    assert result["checks"]["replicas"]["status"] == ("passed" if replicated else "not_applicable")
    assert result["checks"]["reduction"]["status"] == (
        "passed" if command.job.size > 1 and strategy != "pipeline" else "not_applicable"
    )
    if model is not None:
        inputs, target = workloads.Odd().eval_dataset().tensors
        gap = model(inputs) - target
        assert last["eval"] == pytest.approx(
            {"loss": gap.square().mean().item(), "error": gap.abs().mean().item(), "samples": 23}, rel=1e-5
        )
        with h5py.File(command.out / "parity/step-00000020.h5") as file:
            for name, parameter in model.named_parameters():
                torch.testing.assert_close(torch.from_numpy(file["grads"][name][()]), parameter.grad, atol=1e-5, rtol=0)


@pytest.mark.thorough_but("zero1-ranks3|pipeline-ranks3|fsdp-ranks2")
@pytest.mark.ranks(2, 3, 4)
@every_strategy
def test_adamw_in_float64(command, strategy):
    order = {2: "1", 3: "inf", 4: "2"}[command.job.size]
    command(
        f"--workload tests.workloads:Odd --double --strategy {strategy} --global-batch-size 13 --steps 20 "
        "--optimizer adamw --lr 0.01",
        *(
            f"--clip-norm 0.05 --clip-norm-type {order} --warmup-steps 5 --schedule cosine --microbatches 3 "
            f"--activation-checkpointing {QUICK}"
        ).split(),
    )

    def cosine(step):
        return step / 5 if step <= 5 else (1 + math.cos(math.pi * (step - 6) / 15)) / 2

    assert_matches(
        command, 1e-9, workloads.Odd(double=True), 20, 13, adamw, clip=(0.05, float(order)), lr_factor=cosine
    )


@pytest.mark.thorough_but("--stages 2|--shard-size")
@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "split",
    ["pipeline --stages 2", "pipeline --balance 4,2 --pipeline-schedule gpipe --microbatches 3", "fsdp --shard-size 2"],
)
def test_replicas_of_a_split_model_are_compared(command, split):
    result = command(
        f"--workload tests.workloads:Odd --strategy {split} --global-batch-size 13 --steps 20 {SGD} --clip-norm 0.15 "
        f"--audit --reference 2 {QUICK}"
    )
    assert_matches(command, 1e-5, workloads.Odd(), 20, 13, oracle.sgd(), clip=(0.15,))
    assert {check["status"] for check in result["checks"].values()} == {"passed"}
    assert command.job.rank or main(["compare", str(command.out)]) == 0


@pytest.mark.thorough_but("zero1-ranks3|pipeline-ranks3|fsdp-ranks2")
@pytest.mark.ranks(2, 3, 4)
@every_strategy
def test_gpt_with_tied_weights(command, text, strategy):
    stages = "--stages 2" * (strategy == "pipeline" and command.job.size == 4)
    common = (
        f"--data {text} --context 8 --width 8 --heads 2 --strategy {strategy} {stages} --global-batch-size 7 --steps "
        f"20 --eval-every 0 --clip-norm 0.1 {QUICK}"
    )
    if command.job.size == 2:
        result = command(f"--workload tests.workloads:DoubleGpt --optimizer adamw --lr 0.01 {common}")
        assert_matches(command, 1e-9, workloads.DoubleGpt(text, 8, 8, heads=2), 20, 7, adamw, clip=(0.1,))
    else:
        result = command(f"--workload gpt {SGD} {common}")
        assert_matches(command, 1e-5, Gpt(text, 8, 8, heads=2), 20, 7, oracle.sgd(), clip=(0.1,))
    # A pipeline's tied copies are compared too.
    assert result["checks"]["replicas"]["status"] == ("not_applicable" if strategy == "fsdp" else "passed")
    assert "tokens/s" in command.output


@pytest.mark.thorough_but("ddp-ranks3|pipeline-ranks3|fsdp-ranks2")
@pytest.mark.ranks(2, 3, 4)
@every_strategy
def test_discriminator_with_batch_statistics(command, strategy):
    size = command.job.size
    flags = "--activation-checkpointing" * (size == 3)
    command(
        f"--workload tests.workloads:DoubleDiscriminator --image-size 16 --width 3 --strategy {strategy} "
        f"--global-batch-size 13 --steps 20 --eval-every 0 {flags} {QUICK}"
    )
    workload, pieces = workloads.DoubleDiscriminator(16, 3), [len(share(13, size, part)) for part in range(size)]
    assert isinstance(workload, Discriminator)
    model, _ = assert_matches(
        command, 1e-9, workload, 20, 13, lambda model: workload.optimizer(model, None), pieces=pieces
    )
    if model is not None:  # recomputing a layer, or measuring a stage, must not count as another batch
        assert hpcddp.load_weights(command.out)["3.num_batches_tracked"] == (
            20 * size if strategy == "pipeline" else 20
        )


@every_strategy
def test_sum_and_count_with_padding(command, strategy):
    command(
        f"--workload tests.workloads:Padded --strategy {strategy} --global-batch-size 11 --microbatches 3 --steps 8 "
        f"{SGD} --audit --reference 1 {QUICK}"
    )
    model, last = assert_matches(command, 1e-6, workloads.Padded(), 8, 11, oracle.sgd())
    if model is not None:
        inputs, target = workloads.Padded().collate(workloads.Padded().dataset())
        total, count = workloads.Padded().loss(model(**inputs), target)
        assert last["eval"] == pytest.approx({"loss": (total / count).item(), "samples": 61}, rel=1e-5)


@every_strategy
def test_frozen_and_unused_parameters(command, strategy):
    # Before torch 2.13, FSDP needs all ranks to use the same parameters.
    routed = strategy != "fsdp" or torch.__version__ >= "2.13"
    command(
        f"--workload tests.workloads:Unused --frozen --set routed={routed} --strategy {strategy} --global-batch-size "
        f"6 --steps 12 {SGD} --weight-decay 0.1 --audit {QUICK}"
    )
    assert_matches(command, 1e-6, workloads.Unused(frozen=True, routed=routed), 12, 6, oracle.sgd(weight_decay=0.1))


@every_strategy
def test_the_workloads_own_optimizer(command, strategy):
    command(
        f"--workload tests.workloads:Grouped --strategy {strategy} --global-batch-size 13 --steps 8 --lr 0.02 "
        f"--reference 2 {QUICK}"
    )
    assert_matches(command, 1e-6, workloads.Grouped(), 8, 13, lambda model: workloads.Grouped().optimizer(model, 0.02))


@pytest.mark.thorough_but("zero1|fsdp")
@every_strategy
def test_weights_of_several_types_and_layouts(command, strategy):
    flags = f"--workload tests.workloads:Mixed --strategy {strategy} --global-batch-size 13 --parity-every 2 --audit"
    command(f"{flags} --steps 3 --reference 2")
    command(f"{flags} --steps 6 --resume")
    assert_matches(command, 1e-5, workloads.Mixed(), 6, 13, lambda model: workloads.Mixed().optimizer(model, None))
    weights = hpcddp.load_weights(command.out)
    assert {each.dtype for each in weights.values()} == {torch.float16, torch.float32, torch.float64}


@pytest.mark.parametrize("strategy", ["fsdp", "pipeline"])
def test_layers_that_resist_being_built_on_the_meta_device(command, strategy):
    command(f"--workload tests.workloads:SelfReading --strategy {strategy} --global-batch-size 13 --steps 5 {SGD}")
    assert_matches(command, 1e-6, workloads.SelfReading(), 5, 13, oracle.sgd())
    assert command.output.count("every rank builds it whole") == 1


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "pipeline"])
def test_gradient_hooks_still_run(command, strategy):
    command(f"--workload tests.workloads:Hooked --strategy {strategy} --global-batch-size 13 --steps 5 {SGD} {QUICK}")
    assert_matches(command, 1e-6, workloads.Hooked(), 5, 13, oracle.sgd())
    assert "gradient hook" not in command.output


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "fsdp"])
def test_an_optimizer_keeps_its_hooks_and_attributes(command, strategy):
    command(f"--workload tests.workloads:OwnOptimizer --strategy {strategy} --global-batch-size 13 --steps 5 {QUICK}")
    workload = workloads.OwnOptimizer()
    assert_matches(command, 1e-6, workload, 5, 13, lambda model: workload.optimizer(model, None))


@pytest.mark.parametrize("strategy, pieces", [("fsdp", None), ("pipeline", [4, 4, 4])])
def test_pruned_and_normalised_weights(command, strategy, pieces):
    command(f"--workload tests.workloads:Derived --strategy {strategy} --global-batch-size 12 --steps 5 {SGD} {QUICK}")
    assert_matches(command, 1e-6, workloads.Derived(), 5, 12, oracle.sgd(), pieces=pieces)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("Hooked --strategy fsdp", "1.0.weight has a gradient hook, which would never run"),
        ("Fragile --kind hook --strategy pipeline", "the model itself has a hook"),
        ("Fragile --kind memory --strategy fsdp", "1.0.weight and 2.0.weight are two parameters in the same memory"),
        ("Fragile --kind view --strategy pipeline", "2.transposed was computed from a parameter"),
        ("Fragile --kind borrowed --strategy fsdp", "uses a block's weight outside that block's forward()"),
        ("Fragile --strategy zero1", "Insistent cannot be built again"),
    ],
)
def test_what_a_strategy_cannot_keep_is_refused(command, flags, message):
    command(f"--workload tests.workloads:{flags}", status=2)
    assert command.output.count(message) == 1 and "Traceback" not in command.output


def test_an_optimizer_that_cannot_work_on_shards_is_named(command):
    command("--workload tests.workloads:OwnKernel --strategy fsdp", status=2)
    assert command.output.count("Use --strategy zero1") == 1 and "Traceback" not in command.output
    command(f"--workload tests.workloads:OwnKernel --strategy zero1 --steps 1 {QUICK}")


def test_a_model_that_reads_its_weights_and_is_too_large_for_that(command, monkeypatch):
    monkeypatch.setattr("hpcddp.parallel.build.host_memory", lambda: 100)
    command("--workload tests.workloads:SelfReading --strategy fsdp", status=2)
    assert command.output.count("Skip that code for a weight whose is_meta") == 1 and "Traceback" not in command.output


@pytest.mark.thorough_but("ddp|fsdp")
@pytest.mark.ranks(2)
@every_strategy
def test_bf16_is_autocast_over_fp32_weights(command, strategy):
    result = command(
        f"--workload tests.workloads:Odd --strategy {strategy} --global-batch-size 13 --steps 10 {SGD} --precision "
        f"bf16 --audit --reference 3 {QUICK}"
    )
    assert result["checks"]["reference"]["status"] == "passed"
    if command.job.rank == 0:
        weights = hpcddp.load_weights(command.out)
        assert {each.dtype for each in weights.values()} == {torch.float32}
        assert 1e-6 < oracle.largest_gap(weights, oracle.train(workloads.Odd(), 10, 13, oracle.sgd())[0]) < 2e-2


@pytest.mark.thorough_but("ddp")
@pytest.mark.ranks(2)
@every_strategy
def test_compile(command, strategy, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # noqa: SLF001  # Inductor is below

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend=backend))
    command(
        f"--workload tests.workloads:Odd --strategy {strategy} --global-batch-size 8 --steps 4 {SGD} --compile "
        f"--audit --eval-every 0 {QUICK}"
    )
    assert any("linear" in graph.code for graph in graphs)  # though all of the model's code is torch's own
    assert_matches(command, 1e-6, workloads.Odd(), 4, 8, oracle.sgd())


@pytest.mark.thorough
@pytest.mark.ranks(2)
def test_compile_with_inductor(command):
    from torch._inductor import metrics

    torch.compiler.reset()
    metrics.reset()
    command(
        f"--workload tests.workloads:Odd --global-batch-size 8 --steps 4 {SGD} --compile --audit --eval-every 0 {QUICK}"
    )
    assert metrics.generated_kernel_count
    assert_matches(command, 1e-5, workloads.Odd(), 4, 8, oracle.sgd())


@pytest.mark.ranks(1)
def test_one_rank_runs_all_stages(command):
    command(f"--strategy pipeline --balance 2,1 --steps 5 --momentum 0.9 {QUICK}")
    assert_matches(command, 1e-6, Mlp(), 5, 8, oracle.sgd(0.001))


@pytest.mark.parametrize("strategy", ["fsdp", "pipeline"])
def test_only_rank_0_builds_the_whole_model(command, monkeypatch, strategy):
    real, build = [], workloads.Odd.model

    def model(self):
        built = build(self)
        real.append(sum(not each.is_meta for each in built.parameters()))
        return built

    monkeypatch.setattr(workloads.Odd, "model", model)
    command(f"--workload tests.workloads:Odd --strategy {strategy} --steps 1 {QUICK}")
    assert real == [0 if command.job.rank else 10]
    assert "not applicable: no weight is replicated" in command.output
    assert command.job.rank or main(["compare", str(command.out)]) == 2


@pytest.mark.thorough_but("ddp")
@pytest.mark.ranks(2)
@every_strategy
def test_profile(command, strategy):
    command(f"--strategy {strategy} --steps 4 --profile 1 {QUICK}")
    assert sorted(path.name for path in (command.out / "profile").iterdir()) == ["rank-1.json", "rank-1.txt"]
    assert json.loads((command.out / "profile/rank-1.json").read_text())["traceEvents"]
    assert "top operators on rank 1" in command.output and "aten::" in command.output


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--strategy pipeline --balance 1,1,2", "sums to 4, and the model has 3 layers; try --balance 1,1,1"),
        ("--strategy pipeline --stages 4", "4 stages are more than the 3 ranks; use one of 1, 3"),
        ("--strategy pipeline --stages 2", "2 stages do not divide 3 ranks"),
        ("--strategy pipeline --workload tests.workloads:Unsplittable", "Add a layers(model) method"),
        ("--strategy pipeline --workload tests.workloads:Shallow", "3 stages are more than the model's 1 layer"),
        ("--strategy pipeline --microbatches 2 --pipeline-schedule 1f1b", "use --pipeline-schedule gpipe"),
        ("--strategy fsdp --shard-size 2", "--shard-size 2 does not divide 3 ranks"),
        ("--pipeline-schedule gpipe", "add --stages, or drop the option"),
        ("--tensor-parallel 2", "--tensor-parallel 2 does not divide 3 ranks; use one of 1, 3"),
        ("--tensor-parallel 3", "Add a method tensor_plan(model)"),
        ("--sequence-parallel", "add --tensor-parallel"),
        ("--global-batch-size 2", "use --global-batch-size 3 or more"),
        ("--workload tests.workloads:Huge", "--strategy fsdp would fit it on"),
        ("--workload discriminator --optimizer adam", "builds its own optimizer"),
        ("--workload tests.workloads:Streaming", "not a map-style data set"),
        ("--workload toy --eval-every 5", "has no eval_dataset()"),
        ("--num-sample 5", "did you mean --num-samples?"),
        ("--steps 0", "--steps 0 is out of range"),
        ("--workload nowhere.py:Thing", "there is no Python file"),
    ],
)
def test_mistakes_print_once_and_lose_nothing(command, flags, message):
    command(flags, status=2)
    assert command.output.count(message) == command.output.count("error") == 1 and "Traceback" not in command.output
    assert not command.out.exists()


def test_float64_data_is_named_and_the_folder_can_be_used_again(command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(workloads.Odd, "dataset", lambda self: workloads.regression(9, 0, torch.float64))
        command("--workload tests.workloads:Odd", status=2)
    assert command.output.count("the batch holds float64") == 1
    command(f"--workload tests.workloads:Odd --steps 1 {QUICK}")


def test_a_model_that_fits_only_when_sharded_is_told_so(command, monkeypatch):
    monkeypatch.setattr("hpcddp.backends.base.Backend.capacity", lambda self: 3000)
    command("--workload tests.workloads:Odd --optimizer adam", status=2)
    assert "366 parameters" in command.output and "--strategy fsdp would need 1.9 KiB" in command.output
    command(f"--workload tests.workloads:Odd --optimizer adam --strategy fsdp --steps 1 {QUICK}")


def test_the_cost_of_checks_is_claimed_only_once_measured(command):
    command("--steps 2", out="short")
    assert "keeps the checks under" not in command.output
    command("--steps 5", out="longer")
    assert "keeps the checks under" in command.output
