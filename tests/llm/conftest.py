import logging
import shutil

import pytest
import torch

from hpcddp.workloads.llm import Llm
from tests.llm import tiny


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch, first_cache):
    shutil.copytree(first_cache / "attention", tmp_path / "cache/attention")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HPCDDP_CACHE", str(tmp_path / "cache"))
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny Llama's folder. Tests that change one save their own."""
    return tiny.save_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def first_cache(base, tmp_path_factory):
    """Holds the trial of that model's attention, which each test need not repeat."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HPCDDP_CACHE", str(folder))
        Llm(base, tiny.write_lines(tiny.RECORDS, folder / "data.jsonl")).dataset()
    return folder


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "hpcddp")
    return caplog
