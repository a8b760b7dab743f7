"""`llm` in bf16 and fp8: the types that it computes and stores in, and what it comes to beside plain transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils.data import default_collate

import hpcddp
from hpcddp.cli import main
from hpcddp.data.order import samples_at
from hpcddp.tensors import fp8
from hpcddp.workloads.llm import Llm
from tests.faults.planting import hook_engines
from tests.launching import metrics_of, result_of
from tests.llm.checkpoints import save_published
from tests.llm.compilers import Counting, calls
from tests.llm.running import refusal, train, training
from tests.llm.test_forward_pass import OwnModel, assert_as_stock, batch_of, cross_entropy, tuned  # noqa: F401
from tests.llm.test_reference import ONE_STEP
from tests.llm.tiny import RECORDS, save_model, sentence, write_lines
from tests.ranks.test_reference_modules import unasked  # noqa: F401
from tests.standins import attention as standins

BF16 = ("--precision", "bf16")
LORA = (*BF16, "--lora-rank", "2")


@pytest.fixture
def engine_of(tuned):  # noqa: F811
    return tuned


@pytest.fixture
def with_fp8(monkeypatch):
    """torch's CPU build has the operator too, so the arithmetic is the real one."""
    monkeypatch.setattr("hpcddp.backends.base.Backend.has_fp8", lambda backend: True)


@pytest.fixture
def flash(monkeypatch):
    """The accelerators' path."""
    standins.offer(monkeypatch, standins.Flash())
    with standins.flash_on_cpu():
        yield


def frozen_types(weights):
    return {each.dtype for key, each in weights.items() if each.dim() > 1 and "lora_" not in key and "delta" not in key}


def plain_curve(folder, steps, batch, lr):
    """transformers' model in bf16, with the float32 masters that such a loop keeps beside it."""
    workload = Llm(folder, "data.jsonl", context=64, holdout=0)
    rows, curve = workload.dataset(), []
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_cache=False).train()
    masters = [weight.detach().float() for weight in model.parameters()]
    optimizer = torch.optim.AdamW(masters, lr, weight_decay=0)
    for step in range(steps):
        indices = samples_at(np.arange(step * batch, (step + 1) * batch), 1234, len(rows))
        inputs, target = default_collate([rows[int(index)] for index in indices])
        total, count = cross_entropy(model(**workload.hpcddp_plain_inputs(inputs)).logits, target)
        (total / count).backward()
        for master, weight in zip(masters, model.parameters()):
            master.grad, weight.grad = weight.grad.float(), None
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        torch._foreach_copy_([weight.data for weight in model.parameters()], masters)
        curve.append((total / count).item())
    return np.array(curve)


@pytest.mark.parametrize(("precision", "each_step", "at_the_end"), [("bf16", 0.01, 0.002), ("fp8", 0.1, 0.02)])
def test_the_accelerators_path_follows_plain_transformers_for_200_steps(
    flash, with_fp8, base, precision, each_step, at_the_end
):
    write_lines([{"text": f"{sentence(number)} {sentence(number // 5)}"} for number in range(300)])
    flags = (
        f"--base-model {base} --data data.jsonl --context 64 --holdout 0 --global-batch-size 2 --steps 200 --lr 1e-3"
    )
    fixed = "--workload llm --backend cpu --out run --schedule constant --log-interval 1 --checkpoint-every off"
    assert main(f"{fixed} {flags} --precision {precision}".split()) == 0
    result, plain = result_of("run"), plain_curve(base, 200, 2, 1e-3)
    assert (result["kernels"]["attention"], result["warnings"]) == ("varlen_flash", [])
    ours = np.array([line["loss"] for line in metrics_of("run") if "loss" in line])
    assert plain[-20:].mean() < plain[0] / 3
    assert ours == pytest.approx(plain, rel=each_step)
    assert ours[-20:].mean() == pytest.approx(plain[-20:].mean(), rel=at_the_end)


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, {"lora_rank": 2, "add_tokens": "fox"}),
        ("gemma2", {}, {"lora_rank": 2}),
        ("gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}, {}),
        ("qwen3", {}, {}),
        ("mixtral", {"num_local_experts": 2}, {"lora_rank": 2}),
    ],
)
def test_blocks_pass_on_bf16_and_trained_weights_and_gradients_stay_fp32(engine_of, family, changes, options):
    workload = Llm(save_model("model", family, **changes), write_lines(RECORDS), context=96, **options)
    engine, passed = engine_of(workload, precision="bf16"), set()
    for module in engine.model.modules():
        if type(module).__name__.endswith(("DecoderLayer", "GPT2Block")):
            module.register_forward_hook(lambda _, args, output: passed.update({args[0].dtype, output[0].dtype}))
    assert_as_stock(engine, workload, batch_of(workload), 5e-2)
    assert passed == {torch.bfloat16}
    trained = [weight for weight in engine.model.parameters() if weight.requires_grad]
    assert {each.dtype for weight in trained for each in (weight, weight.grad)} == {torch.float32}
    assert frozen_types(engine.model.state_dict()) == {torch.bfloat16 if options else torch.float32}
    assert engine.model(input_ids=torch.arange(5)[None]).logits.isfinite().all()  # as on_step() may, without autocast


def test_a_subclass_s_own_model_is_gathered_in_bf16_too(engine_of, base):
    workload, sizes = OwnModel(base, write_lines(RECORDS), context=96), {}
    engine = engine_of(workload, precision="bf16", strategy="fsdp")
    block = engine.model.model.layers[0]
    block.mlp.register_forward_hook(lambda *_: sizes.update((each.dim(), each.itemsize) for each in block.parameters()))
    engine.forward_backward(*batch_of(workload))
    assert sizes == {2: 2, 1: 4}


def test_microbatches_are_summed_in_fp32(engine_of, base):
    workload = Llm(base, write_lines(RECORDS), context=96)
    engine, rows, parts = engine_of(workload, precision="bf16"), workload.dataset(), []
    with_parts = engine.hook_local_gradients(
        lambda name, part: name.endswith("0.mlp.up_proj.weight") and parts.append(part.clone())
    )
    for row in range(3):
        engine.forward_backward(*default_collate([rows[row]]))
    with_parts.remove()
    total = engine.model.model.layers[0].mlp.up_proj.weight.grad * engine.passes.scale.divisor
    assert torch.equal(total, sum(parts)) and not torch.equal(total, total.bfloat16().float())


@pytest.mark.parametrize("more", [BF16, LORA, ("--precision", "fp8")])
def test_a_resume_is_exact(flash, with_fp8, base, more):
    train(base, *more, "--steps", "6", "--out", "whole")
    train(base, *more, "--steps", "3")
    train(base, *more, "--steps", "6", "--resume")
    whole, resumed = hpcddp.load_weights("whole"), hpcddp.load_weights("run")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    trained = next(each for key, each in resumed.items() if "q_proj.weight" in key or "lora_B" in key)
    assert trained.dtype == torch.float32 and not torch.equal(trained, trained.bfloat16().float())


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_frozen_weights_keep_the_type_and_the_bits_of_their_files(monkeypatch, stored):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model("model"), dtype=torch.float32)
    for weight in model.parameters():
        weight.data *= 1.001
    model.to(stored).save_pretrained("model")
    held = []
    hook_engines(monkeypatch, before_step=lambda engine: held.append(frozen_types(engine.model.state_dict())))
    train("model", *LORA, "--lora-targets", "q_proj", "--steps", "1", "--reference", "1")
    assert held == [{stored}] and result_of("run")["checks"]["reference"]["status"] == "passed"
    assert main(["export", "run", "adapter"]) == main(["export", "run", "merged", "--merge"]) == 0
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("model", "merged"))
    assert {key for key in before if not torch.equal(before[key].float(), after[key])} == {
        f"model.layers.{layer}.self_attn.q_proj.weight" for layer in (0, 1)
    }


def test_frozen_weights_that_come_from_a_run_are_not_rounded(base):
    train(base, "--steps", "1", "--out", "full")
    train(base, *LORA, "--steps", "1", "--init-from", "full")
    train(base, *LORA, "--steps", "2", "--init-from", "full", "--resume")
    key = "model.layers.0.mlp.up_proj."
    kept = hpcddp.load_weights("run")[f"base_model.model.{key}base_layer.weight"]
    assert torch.equal(kept, hpcddp.load_weights("full")[f"{key}weight"]) and kept.dtype == torch.float32


def test_an_adapter_goes_on_from_narrow_weights_and_is_evaluated_in_fp32(base, capsys):
    train(base, *LORA, "--steps", "1", "--out", "first")
    train(base, *LORA, "--steps", "1", "--init-from", "first")
    assert frozen_types(hpcddp.load_weights("run")) == {torch.bfloat16}
    assert main(["evaluate", "run", "--precision", "fp32", "--backend", "cpu"]) == 0


@pytest.mark.usefixtures("unasked", "with_fp8")
@pytest.mark.parametrize("more", [BF16, LORA, ("--precision", "fp8")])
@pytest.mark.parametrize("factor", [1.0, 1.1])
def test_the_default_reference_keeps_its_power(base, monkeypatch, more, factor):
    def plant(engine):
        (layer,) = [each for path, each in engine.model.named_modules() if path.endswith("layers.1.mlp")]
        layer.forward = lambda hidden, right=layer.forward: right(hidden) * factor

    hook_engines(monkeypatch, before_step=plant)
    assert main(training(base, *ONE_STEP, *more)) == 0
    result = json.loads(Path("run/result.json").read_text())
    assert [found["module"].rpartition("layers.")[2] for found in result["warnings"]] == ["1.mlp"] * (factor != 1)
    assert factor != 1 or result["checks"]["reference"]["coverage"]["parameters"] == 1


@pytest.mark.usefixtures("unasked")
@pytest.mark.parametrize("more", [(*BF16, "--strategy", "fsdp"), LORA])
def test_a_router_that_asks_for_fp32_gets_it_and_experts_raise_no_false_alarm(monkeypatch, more):
    types = set()

    def watch(engine):
        (router,) = [each for each in engine.model.modules() if type(each).__name__.endswith("Router")]
        router.register_forward_hook(lambda _, args, output: types.add((router.weight.dtype, output[0].dtype)))

    hook_engines(monkeypatch, before_step=watch)
    assert main(training(save_published(Path("model"), "deepseek_v3"), *ONE_STEP, *more)) == 0
    assert types == {(torch.float32, torch.float32)} and result_of("run")["checks"]["reference"]["status"] == "passed"


def test_fp8_is_refused_where_the_device_lacks_it(base):
    words = training(base, "--precision", "fp8")
    assert "needs NVIDIA GPUs of compute capability 8.9 or more" in refusal(*words)


@pytest.mark.parametrize("fault", ["differs from the plain computation's", "it raises ZeroDivisionError"])
def test_a_wrong_fp8_kernel_is_dropped_and_the_run_is_that_in_bf16(with_fp8, base, monkeypatch, fault):
    right = fp8.scaled_mm
    monkeypatch.setattr(fp8, "scaled_mm", lambda *args, fast: right(*args, fast) * (1.02 / ("differs" in fault)))
    train(base, "--precision", "fp8", "--reference", "1")
    train(base, *BF16, "--out", "usual")
    monkeypatch.setattr("hpcddp.backends.base.Backend.has_fp8", lambda backend: False)
    assert main(["evaluate", "run", "--backend", "cpu"]) == 0
    kernels = result_of("run")["kernels"]
    assert kernels["products"] == "bf16" and fault in kernels["not_used"]["fp8"]
    torch.testing.assert_close(hpcddp.load_weights("run"), hpcddp.load_weights("usual"), rtol=0, atol=0)


@pytest.mark.parametrize(("options", "each_layer"), [({}, 3), ({"lora_rank": 16}, 2)])
def test_in_fp8_each_product_of_a_block_suits_a_gpu(flash, with_fp8, engine_of, base, monkeypatch, options, each_layer):
    products, right = [], fp8.scaled_mm

    def noting(left, columns, *scales, fast):
        assert left.is_contiguous() and columns.t().is_contiguous() and not any(size % 16 for size in columns.shape)
        products.append(left.dtype)
        return right(left, columns, *scales, fast)

    workload = Llm(base, write_lines(RECORDS), context=96, pack=False, **options)
    engine, batch = engine_of(workload, precision="fp8"), batch_of(workload)
    assert engine.parallel.forward_pass.kernels.products == "fp8"
    with monkeypatch.context() as patch:
        patch.setattr(fp8, "scaled_mm", noting)
        engine.forward_backward(*batch)
    assert len(products) == 14 * each_layer - 3 * bool(options)  # a frozen embedding's rows need no gradient
    assert products.count(torch.float8_e4m3fn) == 14


def test_compiled_fp8_blocks_pass_their_trial_and_keep_no_copy_of_a_weight(flash, with_fp8, base, monkeypatch):
    graphs = Counting(monkeypatch)
    train(base, "--precision", "fp8", "--compile", "--no-pack", "--steps", "8", "--replay", "1")
    assert not result_of("run")["warnings"]
    blocks = [[graph for graph in each if calls(graph, "_scaled_mm") > 2] for each in (graphs.forward, graphs.backward)]
    assert [[calls(graph, "_scaled_mm") for graph in each] for each in blocks] == [[7], [14]]
    given = [node.meta["val"] for node in blocks[1][0].graph.find_nodes(op="placeholder")]
    narrow = [each.shape for each in given if torch.is_tensor(each) and each.itemsize == 1]
    assert narrow and not any(all(isinstance(size, int) for size in shape) for shape in narrow)
