"""The xla backend, through hpcddp's own rendezvous, against plain PyTorch on the CPU."""

import os

import h5py
import pytest
import torch
import torch_xla.core.xla_model as xm
from torch_xla.debug import metrics

import hpcddp
from hpcddp.cli import main
from hpcddp.training.trainer import Trainer
from hpcddp.workloads.gpt import Gpt
from tests import oracle, workloads
from tests.launching import metrics_of
from tests.xla import models

every_strategy = pytest.mark.parametrize("strategy", ["ddp", "zero1", "fsdp"])
SGD = "--lr 0.01 --momentum 0.9 --parity-every 1"


def audit(strategy):
    return "--audit" * (strategy != "fsdp")


def assert_matches(train, tolerance, *args, **kwargs):
    model, history = oracle.train(*args, **kwargs)
    assert oracle.largest_gap(hpcddp.load_weights(train.out), model) <= tolerance
    last = metrics_of(train.out)[-1]
    assert (last["loss"], last["grad_norm"]) == pytest.approx(history[-1], rel=1e-4)
    if "clip" in kwargs:
        assert all(norm > 1.5 * kwargs["clip"][0] for _, norm in history), "the clipping must bite"
    return model, last


def assert_same_bits(first, second):
    first, second = hpcddp.load_weights(first), hpcddp.load_weights(second)
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


@every_strategy
def test_clipping_microbatches_and_a_short_evaluation_batch(train, strategy):
    result = train(
        f"--workload tests.workloads:Odd --strategy {strategy} --batch-size 13 --microbatches 2 --steps 12 {SGD} "
        f"--clip-norm 0.15 --eval-every 5 --reference 2 {audit(strategy)}"
    )
    assert (result["backend"], result["checks"]["reference"]["status"]) == ("xla", "passed")
    model, last = assert_matches(train, 1e-6, workloads.Odd(), 12, 13, oracle.sgd(), clip=(0.15,))
    inputs, target = workloads.Odd().eval_dataset().tensors
    gap = model(inputs) - target
    expected = {"loss": gap.square().mean().item(), "error": gap.abs().mean().item(), "samples": 23}
    assert last["eval"] == pytest.approx(expected, rel=1e-5)
    with h5py.File(train.out / "parity/step-00000012.h5") as file:
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(torch.from_numpy(file["grads"][name][()]), parameter.grad, atol=1e-6, rtol=0)


@every_strategy
def test_sum_and_count_through_recomputed_blocks_of_dicts(train, strategy):
    train(
        f"--workload tests.xla.models:Masked --strategy {strategy} --batch-size 6 --microbatches 2 --steps 5 {SGD} "
        "--activation-checkpointing --clip-norm 0.02 --clip-norm-type inf --eval-every 0"
    )
    assert_matches(train, 1e-6, models.Masked(), 5, 6, oracle.sgd(), clip=(0.02, float("inf")))


@every_strategy
def test_gpt_keeps_its_weights_tied(train, tmp_path, strategy):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(f"{n} times {n} is {n * n}." for n in range(200)))
    train(
        f"--workload gpt --data {text} --context 8 --width 8 --heads 2 --depth 1 --strategy {strategy} --steps 5 "
        "--lr 0.1 --parity-every 1 --eval-every 0"
    )
    workload = Gpt(str(text), 8, 8, depth=1, heads=2)
    assert_matches(train, 1e-5, workload, 5, 8, lambda model: torch.optim.SGD(model.parameters(), lr=0.1))


@pytest.mark.parametrize("strategy", ["zero1", "fsdp"])
def test_parameter_groups_and_frozen_layers(train, strategy):
    train(f"--workload tests.workloads:Grouped --frozen --strategy {strategy} --steps 4 --lr 0.02 --eval-every 0")
    workload = workloads.Grouped(frozen=True)
    assert_matches(train, 1e-6, workload, 4, 8, lambda model: workload.optimizer(model, 0.02))


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_gradient_hooks_move_to_the_device(train, strategy):
    train(f"--workload tests.workloads:Hooked --strategy {strategy} --global-batch-size 8 --steps 4 {SGD}")
    assert_matches(train, 1e-5, workloads.Hooked(), 4, 8, oracle.sgd())


@pytest.mark.parametrize("strategy", ["zero1", "fsdp"])
def test_an_optimizer_keeps_its_attributes(train, strategy):
    torch.optim.SGD([torch.zeros(1)])  # from here on, torch runs step hooks in the subclass's super().step() too
    train(f"--workload tests.workloads:OwnOptimizer --no-clamp --strategy {strategy} --global-batch-size 8 --steps 4")
    workload = workloads.OwnOptimizer(clamp=False)
    assert_matches(train, 1e-5, workload, 4, 8, lambda model: workload.optimizer(model, None))


def test_fsdp_recomputes_a_sequence_of_sharded_layers(train):
    train(f"--workload tests.xla.models:Wide --strategy fsdp --steps 3 {SGD} --activation-checkpointing --eval-every 0")
    assert_matches(train, 1e-6, models.Wide(), 3, 8, oracle.sgd())


@every_strategy
def test_bf16_is_autocast_over_fp32_weights(train, strategy):
    result = train(
        f"--workload tests.workloads:Odd --strategy {strategy} --steps 5 {SGD} --precision bf16 --reference 2 "
        "--eval-every 0"
    )
    weights = hpcddp.load_weights(train.out)
    assert result["checks"]["reference"]["status"] == "passed"
    assert {each.dtype for each in weights.values()} == {torch.float32}
    assert 1e-6 < oracle.largest_gap(weights, oracle.train(workloads.Odd(), 5, 8, oracle.sgd())[0]) < 1e-2


@every_strategy
def test_resume_is_exact_with_dropout_and_batch_statistics(train, strategy):
    common = f"--workload tests.workloads:Noisy --strategy {strategy} --optimizer adamw --lr 0.01 --eval-every 0"
    result = train(f"{common} --steps 6 --reference 1", out="whole")
    assert result["checks"]["reference"]["status"] == "passed", "its probe runs BatchNorm's backward in eval mode"
    train(f"{common} --steps 3", out="resumed")
    train(f"{common} --steps 6 --resume", out="resumed")
    assert "resumed from" in train.output
    assert_same_bits(train.out, train.out.with_name("whole"))


def test_recomputing_repeats_the_masks_and_counts_each_batch_once(train):
    common = f"--workload tests.workloads:Noisy --steps 3 {SGD} --eval-every 0"
    train(common, out="kept")
    train(f"{common} --activation-checkpointing", out="recomputed")
    kept, recomputed = (hpcddp.load_weights(train.out.with_name(name)) for name in ("kept", "recomputed"))
    torch.testing.assert_close(recomputed, kept, atol=1e-6, rtol=0)
    assert recomputed["0.1.num_batches_tracked"] == 3


def test_dropout_draws_new_masks_and_leaves_the_callers_stream_alone():
    workload = models.Dropping()
    with hpcddp.init(backend="xla") as world:
        engine = hpcddp.parallelize(world, workload.model, loss=workload.loss, optimizer=oracle.sgd(lr=0.0))
        losses = set()
        for _ in range(3):
            xm.set_rng_state(7)
            engine.forward_backward(*workload.dataset()[:8])
            assert xm.get_rng_state() == 7
            engine.step()
            losses.add(engine.loss())
    assert len(losses) == 3


def count(metric):
    xm.wait_device_ops()
    return (metrics.metric_data(metric) or [0])[0]


@pytest.fixture
def marks(monkeypatch):
    """The compilations and executions so far, at the start of each step."""
    marks, take_step = [], Trainer.take_step

    def marked(*args, **kwargs):
        marks.append((count("CompileTime"), count("ExecuteTime")))
        take_step(*args, **kwargs)

    monkeypatch.setattr(Trainer, "take_step", marked)
    metrics.clear_counters()
    return marks


def test_a_recomputed_block_is_compared_on_the_device_at_every_step(train, marks):
    common = "--workload tests.ranks.test_outside_state:Gained --activation-checkpointing --steps 6 --parity-every 100"
    train(f"{common} --when 0 --eval-every 0 --log-interval 100")
    assert (marks[5][0] - marks[3][0], marks[5][1] - marks[3][1]) == (0, 2), "no further graph, and no reading"
    train(f"{common} --when 4 --reference 0", out="changing", status=2)
    assert "gives another result when it is run again" in train.output


def test_zero1_reduces_large_gradients_in_several_graphs_that_compile_once(train, marks, monkeypatch):
    monkeypatch.setattr("hpcddp.parallel.zero_rows.REDUCED_AT_ONCE", 1)
    train(
        f"--workload tests.workloads:Odd --strategy zero1 --batch-size 13 --steps 6 {SGD} --clip-norm 0.15"
        " --eval-every 0 --parity-every 1"
    )
    assert marks[5][0] == marks[3][0] and marks[5][1] - marks[4][1] >= len(list(workloads.Odd().model().parameters()))
    assert_matches(train, 1e-6, workloads.Odd(), 6, 13, oracle.sgd(), clip=(0.15,))


@every_strategy
def test_a_step_is_one_execution_of_a_graph_that_is_already_compiled(train, marks, strategy):
    """From the start of one step to that of the next, so with checks, logging and a changing learning rate."""
    train(
        f"--workload tests.xla.models:Dropping --strategy {strategy} --steps 12 --optimizer adamw --lr 0.003 "
        f"--schedule cosine --clip-norm 0.1 --parity-every 2 --log-interval 3 --eval-every 7 {audit(strategy)} "
        "--checkpoint-every off"  # or the best evaluation would be saved, after a test of the device
    )
    costs = [(after[0] - before[0], after[1] - before[1]) for before, after in zip(marks, marks[1:])]
    evaluated = costs.pop(6)
    assert costs[3:] == [(0, 2), (0, 1), (0, 2), (0, 2), (0, 1), (0, 2), (0, 1)], "a check's digests are one more"
    assert evaluated[0] <= 1 and evaluated[1] == 2 + 3, "the short last batch is padded to the shape of the others"
    assert set(metrics.executed_fallback_ops()) <= {"aten::_local_scalar_dense"}


@every_strategy
def test_the_average_is_one_more_graph_and_evaluate_reads_it(train, marks, strategy):
    train(f"--workload tests.workloads:Odd --strategy {strategy} --steps 7 --ema 0.5 {SGD} --parity-every 9")
    assert [(after[0] - before[0], after[1] - before[1]) for before, after in zip(marks[3:], marks[4:])] == [(0, 2)] * 3
    scores = metrics_of(train.out)[-1]["eval"]
    inputs, targets = workloads.Odd().eval_dataset().tensors
    model = workloads.Odd().model()
    model.load_state_dict(hpcddp.load_weights(train.out / "model-ema.h5"))
    assert scores["loss"] != scores["ema_loss"] == pytest.approx(workloads.Odd().loss(model(inputs), targets).item())
    assert main(f"evaluate {train.out} --ema --backend xla --predictions {train.out}.h5".split()) == 0
    with h5py.File(f"{train.out}.h5") as file:
        torch.testing.assert_close(torch.from_numpy(file["outputs"][()]), model(inputs))


def test_the_llm_workload_compiles_in_two_steps_whatever_its_rows_hold(train, marks, tmp_path, monkeypatch):
    from hpcddp.workloads.llm import Llm
    from tests.llm import tiny

    monkeypatch.setenv("HPCDDP_CACHE", str(tmp_path / "cache"))
    base, data = tiny.save_model(tmp_path / "base"), tiny.write_lines(tiny.RECORDS, tmp_path / "data.jsonl")
    train(
        f"--workload llm --base-model {base} --data {data} --context 48 --holdout 0.25 --strategy zero1 --steps 5 "
        f"--batch-size 2 --optimizer sgd {SGD} --clip-norm 0.5 --schedule constant"
    )
    assert marks[2][0] == marks[4][0]
    assert set(metrics.executed_fallback_ops()) <= {"aten::_local_scalar_dense"}
    workload = Llm(base, data, context=48, holdout=0.25)
    model, last = assert_matches(train, 1e-5, workload, 5, 2, oracle.sgd(), clip=(0.5,))
    assert last["eval"]["loss"] == pytest.approx(tiny.plain_loss(model.eval(), workload.eval_dataset()), abs=1e-5)


def test_llm_with_trn1_s_kernel_compiles_in_two_steps_too(train, marks, tmp_path, monkeypatch):
    from hpcddp.workloads.llm import Llm
    from tests.llm import tiny
    from tests.standins import attention

    attention.install_nki(monkeypatch)
    monkeypatch.setattr("hpcddp.backends.xla.XlaBackend.attention_kernels", lambda backend: [attention.Trn1()])
    monkeypatch.setenv("HPCDDP_CACHE", str(tmp_path / "cache"))
    base = tiny.save_model(tmp_path / "base", max_position_embeddings=512)
    data = tiny.write_lines(tiny.RECORDS * 6, tmp_path / "data.jsonl")
    result = train(
        f"--workload llm --base-model {base} --data {data} --context 512 --holdout 0.25 --steps 5 --batch-size 2 "
        f"--optimizer sgd {SGD} --clip-norm 0.5 --schedule constant --activation-checkpointing"
    )
    assert (result["kernels"]["attention"], result["warnings"]) == ("nki_flash", [])
    assert marks[-3][0] == marks[-1][0]
    assert set(metrics.executed_fallback_ops()) <= {"aten::_local_scalar_dense"}
    assert_matches(train, 1e-5, Llm(base, data, context=512, holdout=0.25), 5, 2, oracle.sgd(), clip=(0.5,))


def test_a_model_as_from_pretrained_leaves_it_can_be_evaluated(tmp_path):
    import transformers

    from tests.llm import families, tiny

    base, (tokens, target) = tiny.save_model(tmp_path), families.batch(0)

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32", use_cache=False).train()

    with hpcddp.init(backend="xla") as world:
        found = families.split(world, load).evaluate([({"input_ids": tokens}, target)])
    total, count = families.loss(load()(input_ids=tokens), target)
    assert found["loss"] == pytest.approx((total / count).item(), rel=1e-5)


@every_strategy
def test_more_microbatches_make_no_larger_graph_and_no_new_one(train, strategy):
    def largest_graph(microbatches):
        xm.wait_device_ops()
        metrics.clear_all()
        words = f"--batch-size {2 * microbatches} --microbatches {microbatches} --steps 3 --eval-every 0"
        train(f"--workload tests.workloads:Odd --strategy {strategy} {words}", out=f"run{microbatches}")
        return max(size for _, size in metrics.metric_data("TensorsGraphSize")[2])

    assert largest_graph(3) >= largest_graph(12)
    assert count("CompileTime") == 0


def test_split_by_sizes_is_right_or_the_run_warns(train):
    """`make test-xla` runs this with XLA_DISABLE_FUNCTIONALIZATION at 0 and at 1."""
    result = train(f"--workload tests.xla.models:Fused --steps 3 {SGD} --eval-every 0")
    model = oracle.train(models.Fused(), 3, 8, oracle.sgd())[0]
    right = oracle.largest_gap(hpcddp.load_weights(train.out), model) < 1e-6
    warned = "XLA_DISABLE_FUNCTIONALIZATION=1 makes" in train.output
    assert (right, warned) == (
        (False, True) if os.environ.get("XLA_DISABLE_FUNCTIONALIZATION") == "1" else (True, False)
    )
    named = [(found["module"], "not the one that trains" in found["evidence"]) for found in result["warnings"]]
    assert named == ([] if right else [("0", True)])
    assert (result["checks"]["reference"]["status"] == "passed") == right


@pytest.mark.parametrize(
    "words, message",
    [
        ("--strategy pipeline", "cannot run --strategy pipeline"),
        ("--precompile", "--precompile is for the xla backend on Trainium"),
        ("--strategy zero1 --workload tests.workloads:Unused", "is a scalar, which zero1 on XLA cannot shard"),
        ("--strategy fsdp --workload tests.workloads:Odd --double", "takes only float32 weights"),
        ("--strategy zero1 --workload tests.workloads:OwnOptimizer", "the optimizer has a step hook"),
        ("--workload tests.workloads:Fragile --kind memory", "two parameters in the same memory"),
    ],
)
def test_refusals(train, words, message):
    train(words, status=2)
    assert message in train.output and "Traceback" not in train.output
