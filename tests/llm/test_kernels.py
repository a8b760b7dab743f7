"""The accelerators' path, on a CPU: with a kernel, `llm` is still plain transformers, and without a wrong one too."""

import json

import pytest
import torch
import transformers

import hpcddp
from hpcddp.backends.attention import AttentionCall, PlainAttention, Scoring
from hpcddp.runs.result import Kernels
from hpcddp.tensors.nested import to_device
from hpcddp.workloads.llm import Llm
from hpcddp.workloads.llm.kernels import attention_calls
from tests import oracle
from tests.faults.planting import hook_engines
from tests.launching import ROOT, result_of
from tests.llm import test_reference
from tests.llm.running import held_out_loss, train
from tests.llm.test_forward_pass import WINDOWS, Mixing, Skipping, assert_as_stock, batch_of, tuned  # noqa: F401
from tests.llm.test_packing import Operations
from tests.llm.tiny import RECORDS, plain_loss, save_model, write_lines
from tests.ranks.test_reference_modules import unasked  # noqa: F401
from tests.standins import attention as standins
from tests.standins.attention import Flash, Trn1, Trn2

CAPPED = {"sliding_window": 5, "attn_logit_softcapping": 1.0}
LATENT = {"num_key_value_heads": 4, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 4, "q_lora_rank": 8}


@pytest.fixture
def offer(monkeypatch):
    standins.install_nki(monkeypatch)
    with standins.flash_on_cpu():
        yield lambda *kernels: standins.offer(monkeypatch, *kernels)


@pytest.fixture
def engine_of(tuned):  # noqa: F811
    return tuned


def kernels_of(engine):
    return engine.parallel.forward_pass.kernels


@pytest.mark.parametrize(
    ("kernel", "family", "changes", "options", "layout"),
    [
        (Flash, "llama", {}, {"pack": False, "lora_rank": 2}, {"activation_checkpointing": True}),
        (Flash, "llama", {}, {}, {"precision": "bf16"}),
        (Flash, "qwen3", WINDOWS, {}, {}),
        (Flash, "gpt2", {"attn_pdrop": 0}, {}, {}),  # with other dropout, so its rows stay rows
        (Flash, "mixtral", {"num_local_experts": 2, "sliding_window": 5}, {"router_loss": 0}, {}),
        (PlainAttention, "gemma2", CAPPED, {}, {}),
        (PlainAttention, "deepseek_v3", LATENT, {}, {}),
    ],
)
def test_the_loss_and_gradients_are_the_stock_model_s(offer, engine_of, kernel, family, changes, options, layout):
    offer(kernel())
    workload = Llm(save_model("model", family, **changes), write_lines(RECORDS), context=96, **options)
    engine = engine_of(workload, **layout)
    assert (kernels_of(engine).attention, kernels_of(engine).not_used) == (kernel.name, {})
    assert_as_stock(engine, workload, batch_of(workload), 3e-2 if "precision" in layout else 1e-5)
    batch = batch_of(workload)
    if "precision" not in layout:  # metrics get whole logits, of rows that are not joined
        assert engine.evaluate([batch]) == pytest.approx(engine.evaluate([batch], lambda *_: {}), rel=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_soft_cap_goes_to_flex(offer, engine_of, monkeypatch, compiled):
    def whole(backend, function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    torch.compiler.reset()
    monkeypatch.setattr("hpcddp.backends.base.Backend.compile", whole)
    offer(Flash(), standins.unfused_flex(monkeypatch))
    workload = Llm(save_model("model", "gemma2", head_dim=16, **CAPPED), write_lines(RECORDS), context=128)
    engine = engine_of(workload, compile=compiled)
    assert kernels_of(engine) == Kernels("flex", "chunked", {"varlen_flash": "it has no soft cap"})
    assert_as_stock(engine, workload, batch_of(workload))
    assert bool(engine.parallel.compiler.used) == compiled


@pytest.mark.parametrize("kernel", [Trn1, Trn2])
def test_neuron_s_kernels_get_rows_of_one_shape(offer, engine_of, monkeypatch, kernel):
    offer(kernel())
    monkeypatch.setattr("hpcddp.backends.base.Backend.any_shape", False)
    folder = save_model("model", "mistral", sliding_window=5, max_position_embeddings=512)
    workload = Llm(folder, write_lines(RECORDS * 5), context=512)
    engine, batch = engine_of(workload, activation_checkpointing=True), batch_of(workload)
    assert kernels_of(engine).attention == kernel.name
    tables = engine.parallel.forward_pass.arguments(*batch)[0]["record_tables"].by_window[5]
    assert [table.shape for table in tables] == [(3, 1, 512, 512) if kernel is Trn1 else (3, 512)]
    assert_as_stock(engine, workload, batch)


@pytest.mark.parametrize(
    ("kind", "family", "changes", "options", "said"),
    [
        (Llm, "gemma2", CAPPED, {}, "it has no soft cap"),
        (Llm, "llama", {"attention_dropout": 0.1}, {}, "no kernel takes the dropout of a LlamaAttention"),
        (
            Llm,
            "gpt_oss",
            {"num_local_experts": 2, "num_experts_per_tok": 1},
            {"router_loss": 0},
            "no kernel takes the s_aux",
        ),
        (Llm, "llama", {}, {"attention": "sdpa"}, "--attention is sdpa"),
        (Mixing, "llama", {}, {}, "Shifted, which was not tried"),
    ],
)
def test_a_model_that_no_kernel_suits_says_why(offer, engine_of, logged, kind, family, changes, options, said):
    offer(Flash())
    workload = kind(save_model("model", family, **changes), write_lines(RECORDS), context=96, **options)
    engine = engine_of(workload)
    assert said in kernels_of(engine).not_used["varlen_flash"]
    assert "no varlen_flash, since" in logged.text and "is dropped" not in logged.text
    assert_as_stock(engine, workload, batch_of(workload))


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("gemma2", CAPPED)])
def test_inputs_that_are_not_records_get_the_model_s_own_attention(offer, engine_of, family, changes):
    offer(PlainAttention())
    workload = Skipping(save_model("model", family, **changes), write_lines(RECORDS), context=96)
    engine = engine_of(workload)
    assert kernels_of(engine).attention == "plain"
    assert_as_stock(engine, workload, batch_of(workload))


def test_the_calls_are_those_of_the_real_model_and_not_of_a_narrow_one():
    settings = json.loads((ROOT / "tests/llm/configs/Llama-3.1-8B/config.json").read_text())
    config = transformers.LlamaConfig(**settings | {"num_hidden_layers": 1})
    assert attention_calls(config, 4096) == [AttentionCall(32, 8, 128, 128, Scoring(128**-0.5, None, None, 4096))]
    found = attention_calls(transformers.Gemma2Config(num_hidden_layers=2), 64)
    assert found == [AttentionCall(8, 4, 256, 256, Scoring(1 / 16, window, 50.0, 64)) for window in (4096, None)]
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}  # which reads the positions
    assert len(attention_calls(transformers.LlamaConfig(num_hidden_layers=1, rope_parameters=rope), 64)) == 1


class Leaking(Flash):
    name = "leaking"

    def tables(self, positions, window):
        return (super().tables(positions, window)[0][[0, -1]],)

    def attend(self, query, key, value, tables, scoring):
        return super().attend(query, key, value, tables, scoring._replace(longest=1 << 20))


class Raising(Flash):
    name = "raising"

    def attend(self, *arguments):
        raise RuntimeError("no kernel image is available\nfor this device")


@pytest.mark.parametrize(("last", "used"), [([], "by_record"), ([Flash()], "varlen_flash")])
def test_wrong_kernels_are_dropped_with_warnings_and_the_run_is_right(offer, base, logged, capsys, last, used):
    offer(Leaking(), Raising(), *last)
    held_out = train(base, *"--reference 1 --optimizer sgd --momentum 0.9 --weight-decay 0".split())
    reasons = {
        "leaking": "it does not keep to each record and its window",
        "raising": "it raises RuntimeError (no kernel image is available)",
    }
    assert result_of("run")["kernels"] == {"attention": used, "loss": "chunked", "not_used": reasons}
    printed = capsys.readouterr().err + logged.text
    assert all(f"the attention kernel {name} is dropped" in printed for name in reasons)
    plain = Llm(base, "data.jsonl", context=64, holdout=0.25)
    model, _ = oracle.train(plain, 3, 2, oracle.sgd())
    assert oracle.largest_gap(hpcddp.load_weights("run"), model) < 1e-5
    assert plain_loss(model.eval(), held_out) == held_out_loss()


@pytest.mark.parametrize("kernel", [Flash, Leaking])
def test_a_step_builds_no_mask_and_reads_no_value(offer, engine_of, base, monkeypatch, kernel):
    """On the meta device a read raises. The second case shows that the search would find a mask."""
    offer(kernel())
    monkeypatch.setattr("hpcddp.backends.base.Backend.any_shape", False)
    workload = Llm(base, write_lines(RECORDS), context=96)
    chosen = engine_of(workload).parallel.forward_pass
    chosen._to_device = lambda batch: to_device(batch, torch.device("meta"))
    with Operations() as operations:
        inputs, _ = chosen.arguments(*batch_of(workload))
        chosen.root.body.to("meta")(**inputs)[0].sum().backward()
    squares = [shape for _, shapes in operations.seen for shape in shapes if shape[-2:] == (96, 96)]
    assert bool(squares) == (kernel is Leaking)


@pytest.mark.usefixtures("unasked")
@pytest.mark.parametrize("broken", [False, True])
def test_the_default_reference_compares_a_kernel_with_masks(offer, monkeypatch, broken):
    kernel = PlainAttention()
    offer(kernel)

    def run_together(engine):
        kernel.tables = lambda positions, window: PlainAttention().tables(
            torch.arange(positions.shape[1])[None], window
        )

    hook_engines(monkeypatch, before_step=run_together if broken else lambda engine: None)
    result = test_reference.result_of(save_model("model", "gemma2", **CAPPED))
    assert result["kernels"]["attention"] == "plain"
    assert [found["module"] for found in result["warnings"]] == ["model.layers.0.self_attn"] * broken
    assert broken or result["checks"]["reference"]["coverage"]["parameters"] == 1
