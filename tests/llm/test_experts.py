"""Mixtures of experts in one process: the router loss, the experts' kernels and adapters, and a collapsed router."""

import h5py
import peft
import pytest
import torch
import transformers

import hpcddp
from hpcddp.backends import experts as kernels
from hpcddp.backends import experts_trial
from hpcddp.cli import main
from hpcddp.parallel import lean_blocks
from hpcddp.workloads.llm import Llm, routing
from hpcddp.workloads.llm.adapters import lora_layers
from tests import oracle
from tests.launching import metrics_of, result_of
from tests.llm.bases import change_tensors
from tests.llm.compilers import Counting, calls
from tests.llm.preferences import PAIRS
from tests.llm.routed import COEFFICIENT, MIXTURES, SGD_FLAGS, save_mixture, train_by_record
from tests.llm.running import refusal
from tests.llm.test_kernels import offer  # noqa: F401
from tests.llm.tiny import RECORDS, plain_loss, save_model, sentence, write_lines
from tests.standins.attention import Flash


class OwnLoss(Llm):
    def loss(self, output, target):
        losses = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), target.flatten(), reduction="sum")
        return losses, (target >= 0).sum()


def command(folder, more="", workload="llm"):
    data = write_lines(RECORDS)
    return f"--workload {workload} --base-model {folder} --data {data} {SGD_FLAGS} --out run {more}".split()


def assert_as_plain(folder, steps, coefficient=COEFFICIENT, **options):
    workload = Llm(folder, "data.jsonl", context=64, holdout=0, **options)
    torch.manual_seed(1234)
    model = workload.model()
    losses, balances = zip(*train_by_record(model, workload.dataset(), steps, 4, coefficient))
    assert [line["loss"] for line in metrics_of("run")] == pytest.approx(losses, abs=1e-5)
    logged = [line["train"].get("router_loss", 0) for line in metrics_of("run")]
    assert logged == pytest.approx(balances if coefficient else [0] * steps, abs=1e-5)
    assert oracle.largest_gap(hpcddp.load_weights("run"), model) < 1e-5
    return model


@pytest.mark.parametrize("family", MIXTURES)
def test_a_family_trains_record_by_record_and_loads_back(family):
    folder = save_mixture("base", family)
    assert main(command(folder, "--steps 2")) == 0
    model = assert_as_plain(folder, 2)
    assert result_of("run")["kernels"]["experts"] == "grouped_mm"
    assert main(["export", "run", "out"]) == 0
    assert oracle.largest_gap(type(model).from_pretrained("out").state_dict(), model) < 1e-5


@pytest.mark.parametrize(
    ("flags", "workload"),
    [
        ("--activation-checkpointing --microbatches 3 --reference 1", "llm"),
        ("--attention eager --replay 1", "llm"),
        ("--reference 1 --microbatches 2", f"{__name__}:OwnLoss"),
    ],
)
def test_the_router_loss_is_the_same_whichever_way_the_model_runs(monkeypatch, flags, workload):
    monkeypatch.setattr(lean_blocks, "LEAST_ELEMENTS", 0)
    folder = save_mixture("base", "qwen3_moe")
    assert main(command(folder, f"--steps 2 {flags}", workload)) == 0
    assert_as_plain(folder, 2)
    assert result_of("run")["checks"]["reference"]["status"] == ("passed" if "reference" in flags else "off")


def test_rows_without_positions_tell_a_record_s_end_from_the_padding(monkeypatch):
    monkeypatch.setattr("hpcddp.workloads.llm.workload.LONGEST_OPTIONAL_MASK", 0)
    folder = save_mixture("base", "mixtral")
    assert main(command(folder, "--steps 2 --no-pack --attention eager")) == 0
    assert_as_plain(folder, 2, pack=False)


def test_the_held_out_loss_has_no_router_loss_and_the_option_sets_the_weight():
    folder = save_mixture("base", "mixtral")
    assert main(command(folder, "--steps 1 --router-loss 2 --eval-data data.jsonl")) == 0
    model = assert_as_plain(folder, 1, coefficient=2)
    expected = plain_loss(model.eval(), Llm(folder, "data.jsonl", context=64, holdout=0).dataset())
    assert metrics_of("run")[-1]["eval"]["loss"] == pytest.approx(expected, abs=1e-5)
    assert "transformers has none" in refusal(*command(save_model("dense"), "--router-loss 0.1 --out other"))


def test_the_busiest_expert_s_share_is_of_the_whole_step():
    folder = save_mixture("base", "glm4_moe")  # whose routers choose by more than their logits
    rows = Llm(folder, write_lines(RECORDS), context=64, holdout=0).dataset()
    assert main(command(folder, f"--steps 1 --microbatches 3 --global-batch-size {len(rows)}")) == 0
    model, chosen = transformers.AutoModelForCausalLM.from_pretrained(folder), {}
    for block in model.model.layers[1:]:
        block.mlp.experts.register_forward_pre_hook(lambda layer, args: chosen.setdefault(layer, []).append(args[1]))
    for tokens, _ in (record for index in range(len(rows)) for record in rows.records(index)):
        model(torch.from_numpy(tokens[None, :-1]))
    shares = [each.flatten().bincount().max().item() / len(each) for each in map(torch.cat, chosen.values())]
    assert metrics_of("run")[0]["train"] == {"busiest_expert": pytest.approx(max(shares))}


@pytest.mark.parametrize("bias", [0, 50])
def test_health_names_a_collapsed_router(bias):
    folder = save_mixture("base", "gpt_oss", lambda model: model.model.layers[1].mlp.router.bias[3].add_(bias))
    assert main(command(folder, "--steps 3")) == 0
    found = [(each["code"], each["tensors"]) for each in result_of("run")["warnings"]]
    assert found == [("router_collapsed", ["model.layers.1.mlp.router"])] * bool(bias)


def test_a_run_that_began_without_the_router_loss_goes_on_without_it(monkeypatch):
    folder = save_mixture("base", "mixtral")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(routing, "_COEFFICIENTS", ())
        assert main(command(folder, "--steps 1")) == 0
    assert "is now 0.1" in refusal(*command(folder, "--steps 2 --resume --router-loss 0.1"))
    for steps in (2, 3):
        assert main(command(folder, f"--steps {steps} --resume")) == 0
    assert_as_plain(folder, 3, coefficient=0)


class Swapped(kernels.GroupedMm):
    def arrange(self, choices, count):
        return super().arrange(choices.flip(1), count)


@pytest.mark.parametrize(
    ("family", "offered", "used"),
    [
        ("gpt_oss", [kernels.Blocks()], "blocks"),
        ("llama4_text", [kernels.GroupedMm()], "grouped_mm"),
        ("mixtral", [Swapped(), kernels.ByExpert()], "by_expert"),
    ],
)
def test_a_kernel_is_used_once_it_has_been_right(monkeypatch, family, offered, used):
    monkeypatch.setattr(experts_trial, "expert_kernels", lambda _: offered)
    folder = save_mixture("base", family)
    assert main(command(folder, "--steps 3 --lora-rank 2")) == 0
    assert_as_plain(folder, 3, lora_rank=2)
    found = result_of("run")["kernels"]
    assert found["experts"] == used
    assert ("its output differs" in found["not_used"].get("grouped_mm", "")) == (len(offered) > 1)


def test_experts_compute_in_bf16(monkeypatch):
    types, product = set(), kernels.grouped_mm
    monkeypatch.setattr(kernels, "grouped_mm", lambda *args, ends: types.add(args[1].dtype) or product(*args, ends))
    assert main(command(save_mixture("base", "qwen3_moe"), "--steps 1 --precision bf16 --reference 1")) == 0
    assert types == {torch.bfloat16} and result_of("run")["checks"]["reference"]["status"] == "passed"


@pytest.mark.parametrize(
    ("family", "targets", "adapted"),
    [
        ("qwen3_moe", "gate_proj,up_proj,q_proj", "experts.gate_up_proj q_proj.weight"),  # as peft has it
        ("glm4_moe", "gate_proj", "experts.gate_up_proj gate_proj.weight"),
        ("gpt_oss", "gate_proj,up_proj,down_proj", "experts.down_proj experts.gate_up_proj"),
    ],
)
def test_lora_targets_may_name_the_experts_matrices(family, targets, adapted):
    folder = save_mixture("base", family)
    assert main(command(folder, f"--steps 2 --lora-rank 2 --lora-targets {targets}")) == 0
    model = assert_as_plain(folder, 2, lora_rank=2, lora_targets=targets)
    assert sorted({".".join(key.split(".")[-2:]) for key in lora_layers(model)}) == adapted.split()
    assert main(["export", "run", "out"]) == 0
    loaded = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(folder), "out")
    tokens = torch.arange(9)[None]
    assert torch.allclose(loaded(tokens).logits, model(tokens).logits, atol=1e-4)


def test_a_lora_run_leaves_frozen_experts_in_the_base_s_files_and_notices_a_change_to_any():
    folder = save_mixture("base", "qwen3_moe", num_experts=12)
    for steps in (1, 2):
        assert main(command(folder, f"--steps {steps} --lora-rank 2 --resume")) == 0
    assert_as_plain(folder, 2, lora_rank=2)
    with h5py.File("run/model.h5") as file:
        names = []
        file.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    assert {"lora_" in name for name in names if "experts" in name} == {True}
    assert main(["compare", "run", "run"]) == 0
    change_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.experts.10.up_proj.weight"].add_(1))
    assert "has changed" in refusal("export", "run", "out")


def test_a_router_that_peft_cannot_adapt_is_refused():
    folder = save_mixture("base", "llama4_text")
    assert "is a router" in refusal(*command(folder, "--lora-rank 2 --lora-targets router,q_proj"))


@pytest.mark.parametrize("objective", ["dpo", "reward", "classify"])
def test_each_pair_or_record_weighs_the_same_where_the_loss_counts_those(objective):
    folder = save_mixture("base", "qwen3_moe")
    labelled = [{"text": sentence(number), "label": number % 2} for number in range(9)]
    data = write_lines(labelled if objective == "classify" else PAIRS, "judged.jsonl")
    rows = Llm(folder, data, context=64, holdout=0, objective=objective).dataset()
    flags = f"--data {data} --objective {objective} --steps 1 --global-batch-size {len(rows)} --reference 1"
    on, off = ("", "--router-loss 0") if objective == "dpo" else (f"--router-loss {COEFFICIENT}", "")
    assert main(command(folder, f"{flags} {on}")) == main(command(folder, f"{flags} {off} --out without")) == 0
    model, balances = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    for tokens, _ in (record for index in range(len(rows)) for record in rows.records(index)):
        read = torch.from_numpy(tokens[:-1] if objective == "dpo" else tokens)[None]  # a score is of the last token
        balances.append(model(read, output_router_logits=True).aux_loss.item())
    (line,), (without,), expected = metrics_of("run"), metrics_of("without"), sum(balances) / len(balances)
    assert line["train"]["router_loss"] == pytest.approx(expected, abs=1e-5)
    assert line["loss"] - without["loss"] == pytest.approx(COEFFICIENT * expected, abs=1e-5)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_block_with_its_router_loss_is_one_graph(monkeypatch, offer, recompute):  # noqa: F811
    offer(Flash())
    compiler, folder = Counting(monkeypatch), save_mixture("base", "qwen3_moe")
    if recompute:
        monkeypatch.setattr(experts_trial, "expert_kernels", lambda _: [kernels.Blocks()])
    flags = "--activation-checkpointing" if recompute else "--precision bf16 --lora-rank 2"
    assert main(command(folder, f"--steps 3 --compile --reference 0 {flags}")) == 0
    assert result_of("run")["kernels"]["compiled"] == ["Qwen3MoeDecoderLayer", "the loss"]
    assert (len(compiler.forward), len(compiler.backward)) == (2, 1)
    if recompute:
        assert_as_plain(folder, 3)
    else:  # two stacks of matrices, each with an adapter's two factors
        assert calls(compiler.forward[0], "grouped_mm") == 6 and "router_loss" in metrics_of("run")[-1]["train"]


class Hooked(Llm):
    """It has a hook on a block, and samples of its own, which say nothing of their records' weights."""

    def model(self):
        model = super().model()
        model.model.layers[0].register_forward_hook(lambda block, args, hidden: 2 * hidden)
        return model

    def dataset(self):
        return [({name: inputs[name] for name in ("input_ids", "position_ids")}, y) for inputs, y in super().dataset()]


def test_a_subclass_s_hooks_and_samples_keep_the_router_loss():
    flags = "--steps 1 --reference 1 --microbatches 2"
    assert main(command(save_mixture("base", "qwen3_moe"), flags, f"{__name__}:Hooked")) == 0
    assert result_of("run")["checks"]["reference"]["status"] == "passed"
    assert metrics_of("run")[0]["train"]["router_loss"] > 2
