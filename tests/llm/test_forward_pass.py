"""The objective and the attention by record give the stock model's loss and gradients, for less work."""

from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

import hpcddp
from hpcddp.cli import main
from hpcddp.config.settings import EngineConfig
from hpcddp.data.token_rows import IGNORED
from hpcddp.engine.parallelize import build_engine
from hpcddp.parallel import lean_blocks
from hpcddp.workloads.llm import Llm, loss, trial
from tests.launching import metrics_of
from tests.llm.running import train
from tests.llm.test_packing import Operations
from tests.llm.tiny import RECORDS, SIZES, plain_loss, save_model, write_lines

WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.fixture
def tuned(monkeypatch):
    monkeypatch.setitem(loss.LEAST_CHUNK, "cpu", 1)
    monkeypatch.setattr(lean_blocks, "LEAST_ELEMENTS", 0)
    with hpcddp.init(backend="cpu") as world:

        def make(workload, **layout):
            return build_engine(
                world,
                workload.model,
                EngineConfig(**layout),
                loss=workload.loss,
                optimizer=lambda model: torch.optim.SGD(model.parameters()),
                forward_pass=workload.hpcddp_forward_pass,
            )

        yield make


def batch_of(workload):
    return default_collate([workload.dataset()[index] for index in range(3)])


def cross_entropy(logits, target, label_smoothing=0.0):
    logits, target = logits.flatten(0, 1).float(), target.flatten()
    total = nn.functional.cross_entropy(logits, target, reduction="sum", label_smoothing=label_smoothing)
    return total, (target != IGNORED).sum()


def smoothed(logits, target):
    return cross_entropy(logits, target, label_smoothing=0.1)


def assert_as_stock(engine, workload, batch, tolerance=1e-5, plain_loss=None):
    plain = workload.model()
    plain.load_state_dict(engine.model.state_dict())
    torch.manual_seed(engine.seed_of(0))
    with engine.parallel.precision.autocast("cpu"):
        total, count = (plain_loss or cross_entropy)(plain(**workload.hpcddp_plain_inputs(batch[0])).logits, batch[1])
    (total / max(count, 1)).backward()
    engine.forward_backward(*batch)
    engine.step()
    assert engine.loss() == pytest.approx(total.item() / max(count.item(), 1), rel=tolerance)
    largest = max(weight.grad.norm() for weight in plain.parameters() if weight.grad is not None)
    for (name, ours), theirs in zip(engine.model.named_parameters(), plain.parameters()):
        assert (ours.grad is None) == (theirs.grad is None), name
        assert ours.grad is None or (ours.grad - theirs.grad).norm() <= tolerance * largest, name


@pytest.mark.parametrize(
    ("family", "changes", "options", "layout", "joins"),
    [
        ("llama", {"tie_word_embeddings": True}, {}, {}, True),
        ("llama", {}, {"pack": False, "lora_rank": 2}, {"activation_checkpointing": True}, True),
        ("llama", {}, {}, {"precision": "bf16"}, True),
        ("llama", {}, {"attention": "eager", "pack": False}, {}, True),
        ("qwen3", WINDOWS, {}, {}, True),
        ("gemma2", {"sliding_window": 5, "final_logit_softcapping": 2.0}, {}, {}, True),
        ("granite", {"logits_scaling": 3.0}, {}, {}, True),
        ("cohere", {"logit_scale": 0.3}, {}, {}, True),
        ("phi", {}, {}, {}, True),  # its head has a bias
        ("gpt2", {}, {}, {}, False),  # with dropout
        ("gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}, {}, {"activation_checkpointing": True}, True),
        ("bloom", {}, {"pack": False}, {}, False),
        ("opt", {"dropout": 0.0, "word_embed_proj_dim": 32, "ffn_dim": 48}, {}, {}, True),
        ("llama", {"num_hidden_layers": 1}, {}, {"activation_checkpointing": True}, True),  # it is recomputed whole
        ("llama", {}, {"lora_rank": 2, "lora_targets": "lm_head,v_proj"}, {}, True),
        ("phi", {}, {"lora_rank": 2, "add_tokens": "fox"}, {}, True),  # peft trains that token's rows
        ("llama", {"tie_word_embeddings": True}, {"lora_rank": 2, "add_tokens": "fox"}, {}, True),
    ],
)
def test_the_loss_and_gradients_are_the_stock_model_s(tuned, family, changes, options, layout, joins):
    workload = Llm(save_model("model", family, **changes), write_lines(RECORDS), context=96, **options)
    engine = tuned(workload, **layout)
    assert engine.parallel.forward_pass.batching.joins == joins
    assert list(engine.model.state_dict()) == list(workload.model().state_dict())
    assert_as_stock(engine, workload, batch_of(workload), 3e-2 if "precision" in layout else 1e-5)


def test_a_batch_with_nothing_to_learn_has_gradients_of_zero(tuned, base):
    workload = Llm(base, write_lines(RECORDS), context=96)
    inputs, target = batch_of(workload)
    batch = inputs, torch.full_like(target, IGNORED)
    assert_as_stock(tuned(workload), workload, batch)


class Smoothing(Llm):
    def loss_terms(self, predictions):
        likely = 0.9 * predictions.log_probs + 0.1 * predictions.mean_log_probs
        return {"loss": (-likely.sum(), predictions.count), "plain": (-predictions.log_probs.sum(), predictions.count)}


class Squared(Llm):
    """Each token's gradient depends on all the others, as under a loss on whole records."""

    def loss_terms(self, predictions):
        return {"loss": (predictions.log_probs.cumsum(0).mul(predictions.trained).square().sum(), predictions.count)}


def squared(logits, target):
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none")
    return losses[target.flatten() != IGNORED].cumsum(0).square().sum(), (target != IGNORED).sum()


class OwnModel(Llm):
    """It keeps a cache, under which transformers does not find a row's records by their positions."""

    def model(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.base_model, dtype=torch.float32).train()
        model.model.layers[0].mlp.requires_grad_(False)
        return model


@pytest.mark.parametrize(
    ("kind", "plain", "family", "changes", "options"),
    [
        (Smoothing, smoothed, "phi", {}, {}),
        (Smoothing, smoothed, "gemma2", {"final_logit_softcapping": 2.0}, {}),
        (Smoothing, smoothed, "granite", {"logits_scaling": 3.0}, {"lora_rank": 2, "lora_targets": "lm_head"}),
        (Squared, squared, "cohere", {"logit_scale": 0.3}, {}),
    ],
)
def test_an_objective_of_one_s_own_has_torch_s_gradients(tuned, kind, plain, family, changes, options):
    workload = kind(save_model("model", family, **changes), write_lines(RECORDS), context=96, **options)
    engine, batch = tuned(workload), batch_of(workload)
    assert_as_stock(engine, workload, batch, plain_loss=plain)
    scores = engine.evaluate([batch])
    assert scores == pytest.approx(engine.evaluate([batch], lambda output, target: {}), rel=1e-5)  # by whole logits
    assert ("plain" in scores) == ("plain" in engine.metrics()) == (kind is Smoothing)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Llm, {}), (Smoothing, {}), (OwnModel, {}), (Llm, {"lora_rank": 2, "lora_targets": "lm_head"})],
)
def test_no_tensor_has_the_size_of_the_logits_or_of_a_mask(tuned, base, kind, options):
    workload = kind(base, write_lines(RECORDS), context=96, **options)
    engine = tuned(workload)
    batch = batch_of(workload)
    assert list(batch[0]) == ["input_ids", "position_ids"]
    with Operations() as operations:
        engine.forward_backward(*batch)
        engine.step()
        engine.evaluate([batch])
    shapes = {shape for _, operands in operations.seen for shape in operands}
    logits = [shape for shape in shapes if shape[-1:] == (SIZES["vocab_size"],)]
    assert max(shape[:-1].numel() for shape in logits) <= SIZES["hidden_size"] < (batch[1] != IGNORED).sum()
    assert not [shape for shape in shapes if shape[-2:] == (96, 96)]


def test_padding_costs_nothing(tuned, base):
    def operations(context):
        workload = Llm(base, write_lines(RECORDS), context=context, pack=False)
        engine = tuned(workload)
        with FlopCounterMode(display=False) as counter:
            engine.forward_backward(*batch_of(workload))
        return counter.get_total_flops()

    assert operations(64) == operations(128) > 0


def test_lean_blocks_have_the_same_bits_and_compute_no_product_twice(tuned, base, monkeypatch):
    def step(least):
        monkeypatch.setattr(lean_blocks, "LEAST_ELEMENTS", least)
        workload = Llm(base, write_lines(RECORDS), context=96)
        engine = tuned(workload)
        with Operations() as operations:
            engine.forward_backward(*batch_of(workload))
        names = [name for name, _ in operations.seen]
        gradients = [weight.grad for weight in engine.model.parameters()]
        return gradients, names.count("aten.mm.default"), names.count("aten.silu.default")

    lean, usual = step(0), step(1 << 40)
    torch.testing.assert_close(lean[0], usual[0], rtol=0, atol=0)
    assert (lean[1], lean[2]) == (usual[1], 2 * usual[2])


FOCAL = """
from dataclasses import dataclass

import hpcddp


@dataclass
class Focal(hpcddp.Llm):
    gamma: float = 2.0

    def loss_terms(self, predictions):
        log_probs, count = predictions.log_probs, predictions.count
        losses = -log_probs * (1 - log_probs.exp()) ** self.gamma
        return {"loss": (losses.sum(), count), "cross_entropy": (-log_probs.sum(), count)}
"""


def test_an_objective_over_tokens_trains_from_its_file(base):
    Path("focal.py").write_text(FOCAL)
    train(base, "--workload", "focal.py:Focal", "--gamma", "3", "--reference", "1")
    assert main(["export", "run", "tuned"]) == 0
    scores, rows = metrics_of("run")[-1]["eval"], Llm(base, "data.jsonl", context=64, holdout=0.25).eval_dataset()
    expected = plain_loss(transformers.AutoModelForCausalLM.from_pretrained("tuned"), rows)
    assert scores["loss"] < scores["cross_entropy"] == pytest.approx(expected, abs=1e-5)
    assert scores["perplexity"] == pytest.approx(torch.tensor(expected).exp().item(), rel=1e-4)


class OwnLoss(Llm):
    def loss(self, output, target):
        return smoothed(output.logits, target)


class Hooked(Llm):
    def model(self):
        model = super().model()
        model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits / 2))
        return model


class Shifted(nn.Module):
    """It passes each token's state on to the next, whatever record that is of."""

    def forward(self, hidden):
        return hidden + hidden.roll(1, 1)


class Mixing(Llm):
    def model(self):
        model = super().model()
        model.model.norm = Shifted()
        return model


class Skipping(Llm):
    def dataset(self):
        return [(inputs | {"position_ids": 3 + torch.arange(96)}, target) for inputs, target in super().dataset()]


@pytest.mark.parametrize(
    ("kind", "plain", "said"),
    [
        (OwnModel, None, "with attention by record; the loss in chunks; lean blocks"),
        (Skipping, None, "with attention by record"),
        (OwnLoss, smoothed, "whole logits, since OwnLoss has its own loss()"),
        (Hooked, None, "whole logits, since the model has weights, hooks or code"),
        (Mixing, None, "masked attention, since it has a tests.llm.test_forward_pass.Shifted"),
    ],
)
def test_a_subclass_gets_the_fastest_path_that_is_right_and_the_log_says_which(tuned, base, logged, kind, plain, said):
    workload = kind(base, write_lines(RECORDS), context=96)
    assert_as_stock(tuned(workload), workload, batch_of(workload), plain_loss=plain)
    assert said in logged.text


def test_an_error_in_the_trial_is_the_reason_in_the_log(tuned, logged, monkeypatch):
    monkeypatch.setattr("hpcddp.workloads.llm.attention._by_record", lambda *args, **kwargs: 1 / 0)
    tuned(Llm(save_model("model", "qwen2"), write_lines(RECORDS)))
    assert "masked attention, since a small copy of it raises ZeroDivisionError" in logged.text


def test_other_models_keep_transformers_own_attention(tuned, base):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    workload = Llm(base, write_lines(RECORDS), context=96)
    engine, plain = tuned(workload), workload.model()
    assert transformers.AttentionInterface()["sdpa"] is sdpa_attention_forward
    assert plain.config._attn_implementation == "sdpa"
    padded = {"input_ids": torch.arange(10, 16)[None], "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1]])}
    torch.testing.assert_close(engine.model(**padded).logits, plain(**padded).logits)  # as on_step() may call it


def test_a_head_that_does_more_than_is_known_keeps_the_plain_path(base):
    model = Llm(base).model()
    assert trial.fitting_shapings(model) == [loss.Shaping()]
    with model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits.clamp(max=50))):
        assert trial.fitting_shapings(model) == []
    with model.lm_head.register_forward_pre_hook(lambda _, args: args[0] * 2):
        assert trial.fitting_shapings(model) == []
