"""Weights that are published in fp8 or mxfp4 are widened as they are read."""

from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

from hpcddp.cli import main
from hpcddp.errors import UsageError
from hpcddp.parallel.build import build_here
from hpcddp.storage import quantized
from hpcddp.workloads.llm import Llm
from tests.llm.bases import change, change_tensors, read, tensors_in
from tests.llm.checkpoints import load_published, save_in_fp8, save_in_mxfp4, save_published
from tests.llm.running import held_out_loss, train
from tests.llm.tiny import plain_loss

FORMS = {
    "tiles": partial(save_in_fp8, family="deepseek_v3", tile=(12, 20)),  # which divide no matrix
    "whole": partial(save_in_fp8, family="mistral3", tile=None),
    "mxfp4": save_in_mxfp4,
}


@pytest.mark.parametrize("form", FORMS)
def test_any_block_of_a_tensor_is_read_by_itself(form, monkeypatch):
    monkeypatch.setattr(quantized, "_ELEMENTS_AT_ONCE", 50)
    plain = FORMS[form]("base")
    stored = quantized.plain_weights([Path("base/model.safetensors")])
    assert stored.keys() == plain.keys()
    for key, tensor in plain.items():
        where = tuple(slice(size * 5 // 8, size - size // 7) for size in tensor.shape)
        assert stored[key][()].equal(tensor) and stored[key][where].equal(tensor[where])


def test_fp8_has_the_values_that_transformers_gives_it():
    save_in_fp8("base", "qwen3_moe")
    widening = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained("base", quantization_config=widening, dtype="float32")
    torch.testing.assert_close(Llm("base").model().state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_building_the_model_reads_no_weight():
    save_in_mxfp4("base")
    built = build_here(Llm("base").model, [0], whole_here=False)
    assert not built.present and all(pending.stored for pending in built.pending.values())


@pytest.mark.parametrize("form, lora", [("tiles", False), ("whole", True), ("mxfp4", True)])
def test_the_export_is_a_plain_folder_that_loads(form, lora):
    plain = FORMS[form]("base")
    rows = train("base", *["--lora-rank", "2"] * lora)
    assert main(["export", "run", "out", *["--merge"] * lora]) == 0
    assert "quantization_config" not in read("out/config.json") and tensors_in("out").keys() == plain.keys()
    assert plain_loss(load_published("out"), rows) == held_out_loss()
    assert main(["export", "run", "narrow", "--dtype", "bfloat16"]) == 0
    assert {tensor.dtype for tensor in tensors_in("narrow").values()} == {torch.bfloat16}


def test_other_quantizations_and_a_missing_scale_are_refused():
    change(f"{save_published('awq', 'llama')}/config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(UsageError, match="quantized by awq"):
        Llm("awq").model()
    save_in_fp8("base", "llama")
    change_tensors("base", lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight_scale_inv"))
    with pytest.raises(UsageError, match="layers.1.mlp.up_proj.weight in .* has no scale"):
        Llm("base").model()
