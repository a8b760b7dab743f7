import gc
import os
import pickle
import threading

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from hpcddp.training.data_changes import SAMPLES, fingerprint


class Lazy:
    """Opens something on first use, and augments with a generator of its own."""

    def __init__(self):
        self.handle, self.generator = None, np.random.default_rng(0)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.handle = self.handle or threading.Lock()
        if index == 4:
            raise OSError("a bad record")
        return {"text": f"row {index}", "noise": torch.rand(2)}, self.generator.random() if index == 3 else 0


def test_only_the_changed_sample_has_another_digest():
    inputs, target = torch.arange(200.0).view(100, 2).bfloat16(), torch.zeros(100, dtype=torch.long)
    before = fingerprint(TensorDataset(inputs, target))
    target[-1] = 1
    after = fingerprint(TensorDataset(inputs, target))
    assert len(before) == SAMPLES and [index for index in before if before[index] != after[index]] == ["99"]


def test_sampling_leaves_no_trace_and_skips_what_cannot_be_compared():
    dataset, state = Subset(Lazy(), range(5)), torch.get_rng_state()
    before = pickle.dumps(dataset)
    digests = fingerprint(dataset)
    assert pickle.dumps(dataset) == before and torch.equal(torch.get_rng_state(), state)
    assert list(digests) == ["0", "1", "2"] and len(set(digests.values())) == 3
    dataset[0]  # now it holds what cannot be copied
    assert fingerprint(dataset) == digests


class Raw:
    def __init__(self, path):
        self.descriptor = os.open(path, os.O_RDONLY)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return os.pread(self.descriptor, 1, index)

    def __del__(self):
        Raw.closed = True


def test_sampling_runs_no_destructor(tmp_path):
    (tmp_path / "data").write_bytes(b"ab")
    dataset, Raw.closed = Raw(tmp_path / "data"), False
    assert len(fingerprint(dataset)) == 2
    gc.collect()
    assert not Raw.closed
    os.close(dataset.descriptor)
