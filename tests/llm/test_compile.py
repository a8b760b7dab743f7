"""Compiled blocks and a compiled loss on the accelerators' path: what they compute, keep, and cost when they fail."""

# ruff: noqa: F811

import pytest
import torch
from torch.utils.data import default_collate

import hpcddp
from hpcddp.checks.replay.check import ReplayCheck
from hpcddp.checks.replay.kernels import repeatable_kernels
from hpcddp.cli import main
from hpcddp.compat import dispatch_mode
from hpcddp.config.options import Options
from hpcddp.workloads.defaults import with_defaults
from hpcddp.workloads.llm import Llm
from tests import oracle
from tests.launching import metrics_of, result_of
from tests.llm.compilers import Counting, Failing, Wrong, calls, start_afresh
from tests.llm.running import train
from tests.llm.test_forward_pass import Smoothing, assert_as_stock, batch_of, smoothed, tuned  # noqa: F401
from tests.llm.test_kernels import engine_of, offer  # noqa: F401
from tests.llm.test_packing import Operations
from tests.llm.test_precision import plain_curve
from tests.llm.tiny import RECORDS, save_model, sentence, write_lines
from tests.standins.attention import Flash

BOTH = ["LlamaDecoderLayer", "the loss"]
MANY = [{"text": f"{sentence(number)} {sentence(number // 7)}"} for number in range(49)]


@pytest.fixture
def compiled(offer, engine_of):
    offer(Flash())
    return lambda workload, **layout: engine_of(workload, compile=True, **layout)


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({}, {}),
        ({"lora_rank": 2}, {"activation_checkpointing": True}),
        ({"pack": False}, {"keep_activations": "narrow"}),
    ],
)
def test_a_block_is_one_graph_and_twenty_batches_compile_nothing_new(compiled, base, monkeypatch, options, layout):
    compiler, workload = Counting(monkeypatch), Llm(base, write_lines(MANY), context=64, **options)
    engine, rows, starts = compiled(workload, **layout), workload.dataset(), set()
    for first in range(24):
        batch = default_collate([rows[first % 6], rows[7 + first // 6]])
        assert_as_stock(engine, workload, batch)
        tables = engine.parallel.forward_pass.arguments(*batch)[0]["record_tables"]
        starts.add(tuple(tables.by_window[None][0].tolist()))
        assert (len(compiler.forward), len(compiler.backward)) == (2, 1)  # the loss needs none for backward
    engine.evaluate([batch])
    assert len(starts) >= 20 and len(compiler.forward) == 2 and engine.parallel.compiler.used == BOTH


def test_an_objective_that_reads_log_probs_has_a_compiled_loss_in_both_directions(compiled, monkeypatch):
    compiler = Counting(monkeypatch)
    workload = Smoothing(save_model("model", "phi"), write_lines(RECORDS), context=96)  # its head has a bias
    engine, rows = compiled(workload), workload.dataset()
    for first in range(3):
        assert_as_stock(engine, workload, default_collate([rows[first], rows[first + 1]]), plain_loss=smoothed)
    assert [calls(graph, "amax") for graph in compiler.forward] == [0, 1, 1]


# Of a block's seven products, backward never needs the last one's result. It has two products of its own for each.
@pytest.mark.parametrize(
    ("keep", "products", "attention"), [("products", 0, 0), ("narrow", 2, 0), ("attention", 6, 0), (None, 6, 1)]
)
@pytest.mark.parametrize("compile", [False, True])
def test_backward_repeats_what_is_not_kept(offer, engine_of, base, monkeypatch, compile, keep, products, attention):
    offer(Flash())
    compiler, workload = Counting(monkeypatch), Llm(base, write_lines(RECORDS), context=96)
    engine = engine_of(workload, compile=compile, activation_checkpointing=True, keep_activations=keep)
    assert_as_stock(engine, workload, batch_of(workload))
    if compile:
        (graph,) = compiler.backward
        found = calls(graph, "aten.mm") - 14, calls(graph, "_varlen_attn.")
    else:
        loss = engine.parallel.root(*engine.parallel.forward_pass.arguments(*batch_of(workload)))["loss"][0]
        with Operations() as operations:
            loss.backward()
        names = [name for name, _ in operations.seen]
        found = names.count("aten.mm.default") / 2 - 14, sum("_varlen_attn." in name for name in names) / 2
    assert found == (products, attention)


@pytest.mark.parametrize(("options", "layout"), [({}, {}), ({"lora_rank": 2}, {"keep_activations": "products"})])
def test_a_step_s_products_are_those_that_the_model_needs(compiled, base, monkeypatch, options, layout):
    """Attention is left out on both sides, since its kernel is told where each record begins."""

    class Products(dispatch_mode()):
        flops = 0

        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.name() in ("aten::mm", "aten::addmm_"):
                self.flops += 2 * args[-2].numel() * args[-1].shape[1]
            return operator(*args, **(kwargs or {}))

    Counting(monkeypatch)
    monkeypatch.setattr("hpcddp.workloads.llm.flops._attention", lambda *_: 0.0)
    workload = Llm(base, write_lines(MANY), context=128, holdout=0, **options)
    engine, rows = compiled(workload, **layout), workload.dataset()
    batch = default_collate(list(rows))
    engine.train_step(batch)
    with Products() as products:
        engine.train_step(batch)
    assert engine.parallel.compiler.used == BOTH
    assert 0.97 < products.flops / (workload.flops_per_sample * len(rows)) < 1.05


def test_a_block_that_is_not_one_graph_is_compiled_in_pieces(engine_of, base, monkeypatch):
    """As on CPUs, where attention makes a call for each record. Its later pieces settle with the second batch."""
    compiler, workload = Counting(monkeypatch), Llm(base, write_lines(RECORDS), context=64)
    engine, rows, counts = engine_of(workload, compile=True, activation_checkpointing=True), workload.dataset(), []
    for first in range(5):
        assert_as_stock(engine, workload, default_collate([rows[first], rows[first + 1]]))
        counts.append(len(compiler.backward))
    assert engine.parallel.compiler.used == BOTH and counts[0] > 1 and counts[1] == counts[-1]


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda patch: Failing(patch, "forward"), "for LlamaDecoderLayer it raises RuntimeError (Failed to find C"),
        (lambda patch: Failing(patch, "backward"), "for LlamaDecoderLayer it raises RuntimeError (Failed to find C"),
        (lambda patch: Failing(patch, "forward", after=2), "for a later call of LlamaDecoderLayer it raises"),
        (lambda patch: Wrong(patch, "backward", "aten.mm"), "differs from the uncompiled code's by 1%"),
        (lambda patch: Wrong(patch, "forward", "amax"), "in the loss, its output 0 differs"),
    ],
)
def test_a_compiler_that_fails_or_is_wrong_is_dropped_and_the_run_is_right(
    offer, base, monkeypatch, logged, capsys, make, said
):
    offer(Flash())
    make(monkeypatch)
    train(
        base,
        *"--compile --global-batch-size 3 --microbatches 2 --optimizer sgd --momentum 0.9 --weight-decay 0".split(),
    )
    kernels = result_of("run")["kernels"]
    assert said in kernels["not_used"]["compiler"] and kernels["attention"] == "varlen_flash"
    assert (capsys.readouterr().err + logged.text).count("the compiler is dropped") >= 1 and not kernels["compiled"]
    model, _ = oracle.train(Llm(base, "data.jsonl", context=64, holdout=0.25), 3, 3, oracle.sgd())
    assert oracle.largest_gap(hpcddp.load_weights("run"), model) < 1e-5


def test_llm_is_compiled_on_cuda_unless_the_command_says_otherwise(base):
    class OwnStep(Llm):
        def train_step(self, engine, batch):
            engine.step()

    def compiles(workload, backend, **given):
        return with_defaults(Options(**given), workload, True, backend=backend).compile

    assert [compiles(Llm(base), name) for name in ("cuda", "cpu", "xla", "neuron")] == [True, False, False, False]
    assert not (
        compiles(Llm(base), "cuda", compile=False) or compiles(OwnStep(base), "cuda") or compiles(object(), "cuda")
    )
    assert not with_defaults(Options(), Llm(base), True, {"compile": True}, "xla").compile  # a run may move


def test_under_inductor_bf16_follows_plain_transformers_for_200_steps_and_resumes_exactly(offer, base, monkeypatch):
    offer(Flash())
    start_afresh(monkeypatch)
    write_lines([{"text": f"{sentence(number)} {sentence(number // 5)}"} for number in range(300)])
    data = f"--workload llm --base-model {base} --data data.jsonl --context 64 --holdout 0 --global-batch-size 2"
    flags = f"{data} --lr 1e-3 --schedule constant --backend cpu --precision bf16 --compile --log-interval 1".split()
    assert main([*flags, *"--out whole --steps 200 --checkpoint-every 190".split()]) == 0
    assert main([*flags, *"--out resumed --steps 200 --resume-from whole/checkpoints/step-00000190".split()]) == 0
    assert result_of("whole")["kernels"]["compiled"] == result_of("resumed")["kernels"]["compiled"] == BOTH
    ours, plain = [line["loss"] for line in metrics_of("whole") if "loss" in line], plain_curve(base, 200, 2, 1e-3)
    assert ours == pytest.approx(plain, rel=0.02) and sum(ours[-20:]) == pytest.approx(plain[-20:].sum(), rel=0.005)
    torch.testing.assert_close(hpcddp.load_weights("resumed"), hpcddp.load_weights("whole"), rtol=0, atol=0)


def test_replay_s_repeatable_kernels_run_the_compiled_blocks(offer, base, monkeypatch):
    """As on a GPU, where torch's deterministic algorithms are on for the replayed passes alone."""
    offer(Flash())
    compiler = Counting(monkeypatch)
    monkeypatch.setattr(ReplayCheck, "_kernels", lambda check: repeatable_kernels(set()))
    train(base, *"--compile --replay 2 --steps 4".split())
    result = result_of("run")
    assert (result["checks"]["replay"]["status"], result["kernels"]["compiled"]) == ("passed", BOTH)
    assert len(compiler.backward) == 2  # torch compiles once more for that setting
