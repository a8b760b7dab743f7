"""Packing changes the speed and not the loss."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM

from hpcddp.data.packing import best_fit
from hpcddp.errors import UsageError
from hpcddp.workloads.llm import Llm
from hpcddp.workloads.llm.attention import RecordMasks
from tests.llm.tiny import RECORDS, mean_loss, plain_loss, save_model, write_lines

FAMILIES = {
    "llama": {},
    "qwen3": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5},
    "phi3": {},
    "olmo2": {},
    "gpt2": {},
}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("family", "attention"),
    [(family, "eager") for family in FAMILIES] + [(family, "sdpa") for family in FAMILIES if family != "gemma2"],
)
def test_packed_and_unpacked_losses_are_those_of_each_record_alone(family, attention):
    folder, data = save_model("model", family, **FAMILIES[family]), write_lines(RECORDS)
    packed, alone = (Llm(folder, data, data, attention=attention, pack=pack) for pack in (True, False))
    packed.prepare()
    assert packed.model().config._attn_implementation == attention
    assert len(packed.eval_dataset()) < len(alone.eval_dataset()) / 3
    expected = plain_loss(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), alone.eval_dataset())
    assert mean_loss(packed, packed.eval_dataset()) == pytest.approx(expected, abs=1e-5)
    assert mean_loss(alone, alone.eval_dataset()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("rwkv", {}, "from one record to the next"),
        ("bloom", {}, "does not take an attention mask"),
        ("llama", {"sliding_window": 5}, "depends on where in the row"),
        ("roformer", {"is_decoder": True}, "the gradient of roformer.encoder.embed_positions.weight depends"),
    ],
)
def test_a_family_that_cannot_be_packed_is_refused_and_works_unpacked(family, changes, cause):
    folder, data = save_model("model", family, **changes), write_lines(RECORDS)
    with pytest.raises(UsageError, match=f"{cause}.*--no-pack"):
        Llm(folder, data).prepare()
    workload = Llm(folder, data, pack=False, context=64)
    workload.prepare()
    expected = plain_loss(workload.model().eval(), workload.dataset())
    assert mean_loss(workload, workload.dataset()) == pytest.approx(expected, abs=1e-5)


SWITCHING = LONG_ROPE | {"original_max_position_embeddings": 64, "rope_theta": 1e4, "factor": 2.0}
BY_LAYER = {"full_attention": SWITCHING, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
SCALES = {"long_factor": [1.0] * 4, "short_mscale": 1.0, "long_mscale": 1.5}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {"rope_parameters": SWITCHING, "original_max_position_embeddings": 64}),
        ("phimoe", {"rope_parameters": SWITCHING | SCALES, "num_local_experts": 2}),
        ("gemma3_text", {"rope_parameters": BY_LAYER, "layer_types": list(BY_LAYER)}),
    ],
)
def test_rotary_frequencies_that_follow_the_longest_row_are_refused_beyond_their_limit(family, changes):
    folder, data = save_model("model", family, **changes), write_lines(RECORDS)
    for pack in (True, False):
        with pytest.raises(UsageError, match="Use --context 64 or less"):
            Llm(folder, data, pack=pack, context=65).prepare()
    workload = Llm(folder, data, pack=False, context=64)
    expected = plain_loss(workload.model().eval(), workload.dataset())
    assert mean_loss(workload, workload.dataset()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("rope", [{"rope_type": "dynamic", "factor": 4.0}, SWITCHING | {"short_factor": [2.0] * 4}])
def test_rotary_frequencies_that_stay_fixed_train_at_the_full_length(rope):
    data = write_lines([*RECORDS[:6], {"text": "fox " * 200}])
    workload = Llm(save_model("model", rope_parameters=rope), data, holdout=0, context=128)
    expected = plain_loss(workload.model().eval(), workload.dataset())
    assert mean_loss(workload, workload.dataset()) == pytest.approx(expected, abs=1e-5)


def test_attention_that_a_family_lacks_is_refused():
    with pytest.raises(UsageError, match="use --attention eager"):
        Llm(save_model("model", "gemma2"), attention="sdpa").model()


def test_a_model_that_sees_ahead_is_refused():
    with pytest.raises(UsageError, match="attends to later tokens"):
        base = save_model("model", "gemma3_text", use_bidirectional_attention=True)
        Llm(base, write_lines(RECORDS), pack=False).prepare()


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append((str(operation), [value.shape for value in args if isinstance(value, torch.Tensor)]))
        return operation(*args, **kwargs or {})


def test_a_long_unpacked_row_has_no_mask(base, monkeypatch):
    monkeypatch.setattr("hpcddp.workloads.llm.workload.LONGEST_OPTIONAL_MASK", 100)
    workload = Llm(base, write_lines(RECORDS), pack=False)
    assert list(workload.dataset()[0][0]) == ["input_ids"]


@pytest.mark.parametrize("pack", [True, False])
def test_every_row_runs_the_same_operations_and_none_reads_a_value(pack):
    data = write_lines([*RECORDS[:12], {"text": "fox " * 99}])
    workload = Llm(save_model("model", "gemma2", **FAMILIES["gemma2"]), data, holdout=0, context=48, pack=pack)
    model, traces = workload.model(), []
    for row in workload.dataset():
        inputs, target = default_collate([row])
        with Operations() as operations:
            workload.loss(model(**RecordMasks.of(workload.config, 48).added_to(inputs)), target)
        traces.append(operations.seen)
    assert len(traces) > 2 and all(trace == traces[0] for trace in traces)
    assert not [name for name, _ in traces[0] if "_local_scalar" in name or "nonzero" in name]


@settings(deadline=None, database=None, derandomize=True)
@given(st.lists(st.integers(1, 20), max_size=50))
def test_rows_hold_every_record_once_and_no_two_could_be_joined(lengths):
    rows = best_fit(lengths, 20)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    totals = sorted(sum(lengths[index] for index in row) for row in rows)
    assert all(total <= 20 for total in totals) and (len(totals) < 2 or sum(totals[:2]) > 20)
