"""The trial of attention kernels, and the wrappers of the vendors' kernels on stand-ins. No accelerator is involved."""

import logging
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import hpcddp
from hpcddp.backends.attention import AttentionCall, PlainAttention, Scoring
from hpcddp.backends.attention_trial import Demand, choose_kernel
from hpcddp.backends.cuda_attention import Flex, VarlenFlash
from hpcddp.backends.neuron_attention import NkiBounded, NkiFlash
from tests.standins import attention as standins

BF16 = torch.bfloat16


def call(window=None, cap=None, size=16, value_size=16, longest=512):
    return AttentionCall(4, 2, size, value_size, Scoring(0.2, window, cap, longest))


def positions_of(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in lengths]) for lengths in rows])


@pytest.fixture
def choose(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "hpcddp")
    standins.install_nki(monkeypatch)
    with hpcddp.init(backend="cpu") as world, standins.flash_on_cpu():

        def run(kernels, calls, dtype=BF16, row=None):
            standins.offer(monkeypatch, *kernels)
            return choose_kernel(world.backend, Demand(calls, dtype, row))

        yield run


@pytest.mark.parametrize(
    ("kernel", "compiled"),  # XLA has no torch.compile
    [(VarlenFlash((8, 0)), False), (VarlenFlash((8, 0)), True), (NkiFlash(), False), (NkiBounded(), True)],
)
@pytest.mark.thorough
def test_each_wrapper_agrees_with_the_plain_computation(choose, monkeypatch, kernel, compiled):
    if compiled:
        monkeypatch.setattr(kernel, "attend", torch.compile(kernel.attend, backend="aot_eager", fullgraph=True))
    assert choose([kernel], [call(window=100)], row=512) == (kernel, {})


@pytest.mark.thorough
def test_flash_is_found_in_a_torch_without_varlen_attn(choose, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.nn.attention.varlen", None)
    kernel = VarlenFlash((8, 0))
    assert choose([kernel], [call(), call(window=100)]) == (kernel, {})


class Planted(PlainAttention):
    name = "planted"

    def __init__(self, fault):
        self.fault = fault

    def tables(self, positions, window):
        if self.fault == "a window too wide by one":
            window += 1
        if self.fault == "records of one token join the one before":
            positions = torch.where((positions == 0) & (positions.roll(-1) == 0), positions.roll(1) + 1, positions)
        return super().tables(positions, window)

    def attend(self, query, key, value, tables, scoring):
        if self.fault == "no cap":
            scoring = scoring._replace(cap=None)
        if self.fault == "heads grouped in turn":
            key, value = key.repeat(1, 2, 1, 1), value.repeat(1, 2, 1, 1)
        if self.fault == "a gradient 1% too large":
            key.register_hook(lambda gradient: gradient * 1.01)
        if self.fault == "NaN":
            query.register_hook(lambda gradient: gradient * torch.nan)
        if self.fault == "an error in backward":
            value.register_hook(lambda gradient: 1 / 0)
        return super().attend(query.float(), key.float(), value.float(), tables, scoring).to(query.dtype)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("a window too wide by one", "does not keep to each record and its window"),
        ("records of one token join the one before", "does not keep to each record and its window"),
        ("no cap", "its output differs"),
        ("heads grouped in turn", "its output differs"),
        ("a gradient 1% too large", "its gradient of the keys differs"),
        ("NaN", "its gradient of the queries differs"),
        ("an error in backward", "it raises ZeroDivisionError"),
    ],
)
def test_a_wrong_kernel_is_dropped_with_a_warning_and_the_next_is_used(choose, caplog, fault, said):
    right = Planted(None)
    kernel, reasons = choose([Planted(fault), right], [call(window=200, cap=50.0, value_size=8, longest=300)])
    assert kernel is right and said in reasons["planted"]
    assert [(one.levelname, said in one.message) for one in caplog.records] == [("WARNING", True)]


def test_while_neuron_only_collects_graphs_their_results_drop_no_kernel(monkeypatch):
    kernel = Planted("NaN")
    standins.offer(monkeypatch, kernel)
    with hpcddp.init(backend="cpu") as world:
        monkeypatch.setattr(world.backend, "choice", replace(world.backend.choice, on_neuron=True))
        monkeypatch.setenv("NEURON_EXTRACT_GRAPHS_ONLY", "1")
        assert choose_kernel(world.backend, Demand([call()], BF16, 512)) == (kernel, {})


def test_a_kernel_that_will_not_import_is_dropped(choose, monkeypatch):
    monkeypatch.setitem(sys.modules, "neuronxcc.nki.kernels", None)
    kernel, reasons = choose([NkiFlash()], [call()])
    assert kernel is None and "ModuleNotFoundError" in reasons["nki_flash"]


@pytest.mark.parametrize(
    ("kernel", "demand", "said"),
    [
        (VarlenFlash((7, 5)), {}, "compute capability"),
        (VarlenFlash((9, 0)), {"dtype": torch.float32}, "--precision bf16"),
        (VarlenFlash((9, 0)), {"calls": [call(), call(cap=50.0)]}, "soft cap"),
        (VarlenFlash((9, 0)), {"calls": [call(size=24)]}, "of one size"),
        (NkiBounded(), {"calls": [call(size=256, value_size=256)]}, "at most 128"),
        (NkiFlash(), {"row": 1000}, "a multiple of 512"),
    ],
)
def test_a_known_limit_is_a_reason_and_no_warning(choose, caplog, kernel, demand, said):
    found, reasons = choose([kernel], **{"calls": [call()]} | demand)
    assert found is None and said in reasons[kernel.name] and not caplog.records


@pytest.mark.parametrize("window", [None, 5, 257])
def test_flex_s_tables_are_those_that_torch_finds_from_the_whole_mask(window):
    positions = positions_of([3, 509, 128], [128, 1, 255, 256])
    tables = Flex().tables(positions, window)

    def sees(row, head, token, other):
        return (other <= token) & (token - other <= positions[row, token]) & (token - other < (window or 640))

    wanted = create_block_mask(sees, 2, None, 640, 640, device="cpu")
    names = [f"{kind}_{part}" for kind in ("kv", "full_kv", "q", "full_q") for part in ("num_blocks", "indices")]
    torch.testing.assert_close(list(tables[1:]), [getattr(wanted, name) for name in names], check_stride=True)


def test_flex_has_what_flash_lacks(choose, monkeypatch):
    kernel = standins.unfused_flex(monkeypatch)
    found, reasons = choose([VarlenFlash((9, 0)), kernel], [call(100, 30.0, size=32, longest=256)], torch.float32)
    assert (found, reasons) == (kernel, {"varlen_flash": "it needs --precision bf16"})
