import random

import numpy as np
import pytest
import torch

from hpcddp.data.batches import IndexedDataset

SHARED = np.random.default_rng(0)


class Noisy:
    def __init__(self, draw, generator=None):
        self.draw, self.transforms = draw, [{"generator": generator}]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return float(self.draw(self.transforms[0]["generator"], index)), index


def from_torch(generator, index):
    return torch.rand((), generator=generator)


def from_method(generator, index):
    return generator.random()


@pytest.fixture
def warnings(monkeypatch):
    logged = []
    monkeypatch.setattr("hpcddp.data.own_generators.log.warning", logged.append)
    return logged


def draws(dataset, collate=None):
    samples = IndexedDataset(dataset, collate, 0, "dataset")
    return [value for inputs, _ in samples.evaluation(0, 1, 2) for value in inputs.tolist()]


@pytest.mark.parametrize(
    ("draw", "make"),
    [
        (from_method, np.random.default_rng),
        (from_method, np.random.RandomState),
        (from_method, random.Random),
        (from_torch, torch.Generator().manual_seed),
    ],
)
def test_a_generator_of_the_data_set_gets_one_warning_and_keeps_its_draws(draw, make, warnings):
    expected = [Noisy(draw, generator)[index][0] for generator in [make(0)] for index in range(8)]
    assert draws(Noisy(draw, make(0))) == expected
    assert len(warnings) == 1 and "Noisy.transforms[0]['generator']" in warnings[0]


def test_a_generator_is_found_in_a_module_and_in_a_closure_of_collate(warnings):
    masks = random.Random(0)
    draws(Noisy(lambda generator, index: SHARED.random()))
    draws(Noisy(lambda generator, index: 0), lambda items: (torch.tensor([masks.random()]), None))
    assert ["SHARED" in warnings[0], "masks" in warnings[1]] == [True, True]


@pytest.mark.parametrize(
    "dataset",
    [
        Noisy(from_method, np.random),
        Noisy(lambda generator, index: generator(), random.random),
        Noisy(lambda generator, index: generator(), np.random.rand),
        Noisy(from_torch, torch.default_generator),
        Noisy(lambda generator, index: index, np.random.default_rng(0)),
        Noisy(lambda generator, index: from_torch(generator.manual_seed(index), index), torch.Generator()),
    ],
    ids=["numpy", "python", "numpy-function", "torch", "unused", "seeded-by-index"],
)
def test_draws_that_depend_on_the_sample_alone_get_no_warning(dataset, warnings):
    assert draws(dataset) == draws(dataset)
    assert not warnings
