"""Unchanged Hugging Face models under tensor parallelism and in stages, against plain transformers."""

from functools import cache

import pytest
import torch
import transformers

import hpcddp
from tests.llm import families
from tests.llm.families import FAMILIES, builder

LORA = {"target_modules": "all-linear"}


@pytest.fixture
def world():
    with hpcddp.init(backend="cpu") as world:
        yield world


@cache
def expected(family):
    return families.train_plainly(builder(family))


def assert_matches(world, engine, plain):
    weights, history = families.train(engine)
    if world.rank == 0:
        plain_weights, plain_history = plain()
        assert min(plain_history[1::2]) > 1.5 * families.CLIP, "the clipping must bite"
        assert history == pytest.approx(plain_history[-len(history) :], rel=1e-5)
        assert families.largest_gap(weights, plain_weights) < 1e-5
    hpcddp.check_parity(world, engine)


@pytest.mark.parametrize("sequence", [False, True], ids=["whole", "sequence"])
@pytest.mark.parametrize(
    "strategy, degree", [*((name, degree) for name in ("ddp", "zero1", "fsdp") for degree in (2, 4)), ("pipeline", 2)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_family(world, family, strategy, degree, sequence):
    layout = {"strategy": strategy, "tensor_parallel": degree, "sequence_parallel": sequence}
    engine = families.split(world, builder(family), **layout)
    whole = sum(map(torch.Size.numel, map(torch.Size, engine.parallel.index.shapes.values())))
    assert sum(piece.tensor.numel() for piece in engine.tensors("weights")) < 1.5 * whole / degree
    assert_matches(world, engine, lambda: expected(family))


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "fsdp"])
def test_stages_need_no_wrapper(world, strategy):
    engine = families.split(world, builder("gemma2"), strategy=strategy, stages=2, activation_checkpointing=True)
    assert_matches(world, engine, lambda: expected("gemma2"))


def test_a_users_own_from_pretrained_with_an_evaluation_midway(world, folder):
    world.job.channel.on_root(lambda: builder("llama")().save_pretrained(folder))

    def build():
        return transformers.AutoModelForCausalLM.from_pretrained(folder).train()

    engine = families.split(world, build, tensor_parallel=2, stages=2, strategy="fsdp", activation_checkpointing=True)
    families.train(engine, 2)
    inputs, target = families.batch(2)
    scores = engine.evaluate([({"input_ids": inputs}, target)])
    assert scores["loss"] == pytest.approx(expected("llama")[1][4], rel=1e-5)
    assert_matches(world, engine, lambda: expected("llama"))


def test_a_decoder_that_runs_a_block_twice_is_refused(world):
    def build():
        model = builder("llama", num_hidden_layers=4)()
        model.model.layers[3] = model.model.layers[2]
        return model

    engine = families.split(world, build, stages=2)
    with pytest.raises(hpcddp.UsageError, match="does not call each block once and in order"):
        families.train(engine, 1)


@pytest.mark.ranks(8)
@pytest.mark.parametrize("strategy", ["ddp", "zero1", "fsdp"])
def test_two_by_two_by_two(world, strategy):
    layout = {"tensor_parallel": 2, "stages": 2, "sequence_parallel": True, "activation_checkpointing": True}
    assert_matches(
        world, families.split(world, builder("qwen3"), strategy=strategy, **layout), lambda: expected("qwen3")
    )


@pytest.mark.parametrize(
    "family, layout",
    [
        ("llama", {"tensor_parallel": 4, "sequence_parallel": True, "activation_checkpointing": True}),
        ("phi3", {"tensor_parallel": 2, "strategy": "fsdp", "microbatches": 2}),
        ("qwen3", {"tensor_parallel": 2, "stages": 2}),
    ],
)
def test_lora(world, family, layout):
    build = builder(family, lora=LORA)
    assert_matches(world, families.split(world, build, **layout), lambda: families.train_plainly(build))


def test_a_checkpoint_resumes_under_any_other_layout(world, folder):
    layouts = [
        {"tensor_parallel": 4},
        {"tensor_parallel": 2, "strategy": "fsdp", "sequence_parallel": True},
        {"stages": 2, "strategy": "zero1"},
        {"tensor_parallel": 2, "strategy": "zero1"},
        {"tensor_parallel": 2, "strategy": "pipeline"},
    ]
    for steps, layout in enumerate(layouts, 1):
        engine = families.split(world, builder("qwen3"), **layout)
        hpcddp.resume(engine, folder)
        if steps < len(layouts):
            families.train(engine, steps)
            hpcddp.save_checkpoint(engine, folder)
    assert_matches(world, engine, lambda: expected("qwen3"))


def test_dropout_differs_between_slices_and_is_repeated_when_recomputed(world):
    build = builder("llama", lora=LORA | {"lora_dropout": 0.2}, attention_dropout=0.3)
    layout = {"tensor_parallel": 4, "sequence_parallel": True}
    results, draws = [], []
    for recompute in (False, True):
        engine = families.split(world, build, activation_checkpointing=recompute, **layout)
        attention = engine.model.base_model.model.model.layers[0].self_attn
        attention.o_proj.register_forward_pre_hook(lambda *_: draws.append(torch.get_rng_state().numpy().tobytes()))
        results.append(families.train(engine, 2))
        hpcddp.check_parity(world, engine)
    assert results[0][1] == pytest.approx(results[1][1], rel=1e-6)
    assert len(set(world.job.channel.allgather(draws[0]))) == 4


@pytest.mark.parametrize("sequence", [False, True])
def test_a_large_model_is_verified_by_its_blocks(world, monkeypatch, sequence):
    monkeypatch.setattr("hpcddp.parallel.tensor.verify._WHOLE_PARAMETERS", 0)
    layout = {"tensor_parallel": 4, "sequence_parallel": sequence}
    assert_matches(world, families.split(world, builder("gemma2"), **layout), lambda: expected("gemma2"))
    # OLMo 2 normalises over all heads, so a plan that keeps them apart is wrong.
    plan = {"model.layers.*.self_attn.v_proj": "colwise", "model.layers.*.self_attn.o_proj": "rowwise"}
    plan |= {"model.layers.*.self_attn.q_proj": "colwise", "model.layers.*.self_attn.k_proj": "colwise"}
    with pytest.raises(hpcddp.UsageError, match=r"model.layers.0 \(Olmo2DecoderLayer\) does not compute what it does"):
        families.train(families.split(world, builder("olmo2"), tensor_plan=plan, **layout), 1)


def test_a_degree_that_does_not_divide_the_heads_is_refused_with_those_that_do(world):
    build = builder("llama", num_attention_heads=6, num_key_value_heads=3, hidden_size=48)
    with pytest.raises(hpcddp.UsageError, match="4 does not divide the 6 attention heads of .*use 3 or 6 where"):
        families.split(world, build, tensor_parallel=4)
