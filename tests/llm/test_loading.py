import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from hpcddp.errors import UsageError
from hpcddp.parallel.build import build_here
from hpcddp.storage import safetensors
from hpcddp.storage.safetensors import StoredWeight, locate, read_slice
from hpcddp.tensors.layout import Layout, Span
from hpcddp.tensors.placement import LocalTensor
from tests.launching import mpirun, run
from tests.llm import loading_cases
from tests.llm.loading_cases import CASES, plain_model

NAMES = list(CASES)
ALL_STORED = NAMES[: NAMES.index("new_head")]
HELD_BY_RANK_0 = NAMES[NAMES.index("pissa") :]
HELD_BY_EVERY_RANK = ["changed_and_read", "numpy", "saved_again", "removed_folder"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    loading_cases.save_files(root)
    return root


def build(case, files, rank):
    torch.manual_seed(1)
    return build_here(lambda: CASES[case](files), [0 if rank else sys.maxsize, sys.maxsize], rank == 0)


def outline(model):
    named = model.named_parameters(remove_duplicate=False)
    first = {id(weight): name for name, weight in model.named_parameters()}
    return [
        (name, first[id(weight)], type(weight), weight.shape, weight.dtype, weight.requires_grad)
        for name, weight in named
    ]


@pytest.mark.parametrize("case", CASES)
def test_a_build_without_weights_gives_the_bits_of_a_plain_one(case, files):
    plain, generator = plain_model(case, files), torch.get_rng_state()
    first = build(case, files, 0)
    assert torch.equal(torch.get_rng_state(), generator)
    other = build(case, files, 1)
    assert outline(first.module) == outline(other.module) == outline(plain)
    for name, expected in plain.named_parameters():
        values = first.pending[name].values() if name in first.pending else first.present[name]
        assert torch.equal(values, expected), name
        for built in (first, other):
            stored = built.pending[name].stored if name in built.pending else None
            assert stored is not None or case not in ALL_STORED, name
            assert stored is None or torch.equal(read_slice(stored, dtype=expected.dtype), expected), name
    torch.testing.assert_close(dict(first.module.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0)
    for built in (first, other):
        assert all(type(buffer) is torch.Tensor for buffer in built.module.buffers())
        assert getattr(built.module, "largest", None) == getattr(plain, "largest", None)
        assert case != "kept_copy" or (
            type(built.module.start) is torch.Tensor and built.module.start.equal(plain.start)
        )

    def held(built):
        return sum(weight.numel() for weight in built.module.parameters() if not weight.is_meta)

    total = sum(weight.numel() for weight in plain.parameters())
    assert (first.notice is not None) == (case in [*HELD_BY_RANK_0, "other_shape"]), first.notice
    assert first.notice or held(first) < total / 20
    assert (other.notice is not None) == (case in HELD_BY_EVERY_RANK), other.notice
    assert other.notice or held(other) < total / 20


def test_a_second_model_that_is_kept_aside_has_its_weights(files):
    aside = []

    def factory():
        aside.append(loading_cases.load(files / "tied"))
        return loading_cases.load(files / "llama")

    assert build_here(factory, [0], False).pending
    assert len(aside) == 1 and {type(weight) for weight in aside[0].parameters()} == {nn.Parameter}
    torch.testing.assert_close(aside[0].state_dict(), plain_model("tied", files).state_dict(), rtol=0, atol=0)


def test_a_mistake_in_the_factory_is_raised_without_loading_the_model(files):
    calls = []

    def factory():
        calls.append(loading_cases.load(files / "gpt2"))
        return loading_cases.lora(calls[-1])

    with pytest.raises(ValueError, match="not found"):
        build_here(factory, [0, sys.maxsize], False)
    assert len(calls) == 1 and "data" not in vars(torch.Tensor)


def test_slices_are_read_in_parts_and_a_changed_file_is_refused(tmp_path, monkeypatch):
    whole, path = torch.randn(11, 6).bfloat16(), str(tmp_path / "model.safetensors")
    save_file({"weight": whole}, path)
    stored = StoredWeight(*locate(path), "weight", (11, 6), torch.bfloat16, path)
    monkeypatch.setattr(safetensors, "_MAPPED_BYTES", 30)
    layout = Layout([0], (11, 6), ((Span(1, 6), Span(9, 11)), (Span(2, 5),)))
    piece = LocalTensor("weights", "weight", torch.empty(7, 3), layout)
    assert torch.equal(piece.cut(stored, torch.float32), whole[[1, 2, 3, 4, 5, 9, 10], 2:5].float())
    assert stored[(slice(11, 11),)].shape == (0, 6)
    save_file({"weight": whole[:5]}, path)
    with pytest.raises(UsageError, match=r"weight in .* of shape \(5, 6\), and was"):
        read_slice(stored)


def test_a_file_in_the_hubs_cache_is_named_by_model_and_commit():
    assert locate("/c/models--me--tiny/snapshots/abc/text/model.safetensors") == (
        "me/tiny",
        "abc",
        "text/model.safetensors",
    )
    assert locate("/my/tiny/model.safetensors") == ("/my/tiny", None, "model.safetensors")


def test_two_ranks_get_their_slices(files):
    stored = {"lora:fsdp": 22, "lora:ddp": 22, "tied:pipeline": 20, "own_dtype:fsdp": 20, "resized:fsdp": 19}
    stored |= {"experts:fsdp": 21, "from_scratch:tensor": 0, "plain:tensor": 21, "from_scratch:zero1": 0}
    done = run([*mpirun(2), sys.executable, "-m", "tests.llm.loading_cases", files, *stored])
    assert done.status == 0, done
    for case, count in stored.items():
        assert f"{case.replace(':', ' under ')}: {count} stored" in done.output
    assert done.output.count("before it is split") == 1, done
