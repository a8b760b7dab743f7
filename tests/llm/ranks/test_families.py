"""Each popular family on the layout that asks most of it. `make test-families` has every family on every layout."""

import pytest

from hpcddp.checks.reference.modules import comparison
from tests.llm import sweep
from tests.llm.checkpoints import save_in_fp8, save_in_mxfp4, save_published, save_widened_twin
from tests.llm.tiny import RECORDS, write_lines
from tests.ranks.test_reference_modules import unasked  # noqa: F401


@pytest.fixture(scope="module")
def cache(request, tmp_path_factory):
    return request.config.job.channel.broadcast(str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def shared_trials(cache, monkeypatch):
    monkeypatch.setenv("HPCDDP_CACHE", cache)


@pytest.mark.parametrize(
    "family, layout",
    [
        ("deepseek_v3", "--tensor-parallel 4"),
        ("gemma4", "--tensor-parallel 4 --sequence-parallel"),
        ("gemma4", "--stages 4 --activation-checkpointing"),
        ("llama4", "--tensor-parallel 2 --strategy fsdp --activation-checkpointing"),
        ("qwen3_5", "--tensor-parallel 4 --sequence-parallel --activation-checkpointing"),
        ("qwen3_vl", "--stages 2 --strategy fsdp"),
    ],
)
def test_it_equals_plain_transformers_and_loads_in_its_class(job, folder, family, layout):
    outcome = sweep.compare(job, folder, family, layout)
    assert (outcome.verdict, outcome.packed) == ("matches", True), outcome.detail
    assert "attention by record" in outcome.log and "warning" not in outcome.log


@pytest.mark.parametrize("save", [save_in_mxfp4, lambda base: save_in_fp8(base, "qwen3_moe")], ids=["mxfp4", "fp8"])
def test_each_rank_widens_its_own_slices(job, folder, save):
    base, twin = folder / "quantized", folder / "twin"
    job.channel.on_root(lambda: save_widened_twin(base, twin, save(base)))
    outcome = sweep.compare(job, folder, base.name, "--tensor-parallel 2 --strategy fsdp", plain=twin)
    assert outcome.verdict == "matches", outcome.detail
    assert "rank 0 holds" not in outcome.log and "every rank" not in outcome.log


def flags_for(job, folder, family):
    base = job.channel.on_root(lambda: save_published(folder / "base", family))
    data = job.channel.on_root(lambda: write_lines(RECORDS, folder / "data.jsonl"))
    return f"--workload llm --base-model {base} --data {data} --context 64 --holdout 0 --global-batch-size 2"


@pytest.mark.usefixtures("unasked")
@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_the_comparison_block_by_block_raises_no_false_alarm(command, job, folder, monkeypatch, family):
    monkeypatch.setattr(comparison, "_WHOLE_BYTES", 0)
    result = command(f"{flags_for(job, folder, family)} --steps 1 --tensor-parallel 4")
    assert result["warnings"] == [] and result["checks"]["reference"]["status"] == "passed"


@pytest.mark.parametrize("family, precision", [("deepseek_v3", "fp32"), ("qwen3_5", "bf16")])
def test_adapters_follow_the_heads_of_their_layers(command, job, folder, family, precision):
    more = f"--tensor-parallel 4 --sequence-parallel --lora-rank 2 --lr 0.01 --precision {precision}"
    result = command(f"{flags_for(job, folder, family)} {more} --steps 2 --reference 2")
    assert result["warnings"] == [] and result["checks"]["reference"]["status"] == "passed"
