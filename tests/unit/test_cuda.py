"""The CUDA backend's decisions, with torch.cuda and the process group replaced by stand-ins. No GPU is involved."""

import os
from types import SimpleNamespace

import pytest
import torch

from hpcddp.backends.choice import BackendChoice
from hpcddp.backends.cuda import CudaBackend
from hpcddp.backends.hardware import Hardware
from hpcddp.errors import UsageError
from hpcddp.launch.channel import Channel


@pytest.fixture
def open_rank(monkeypatch):
    """Opens one rank of a node. `shown` lists the GPUs that it can see, and `peers` those that the others took."""

    def open_(local_rank, shown, peers=(), deterministic=False):
        calls, channel = [], Channel()
        channel.allgather = lambda own: [*(f"GPU-{each} on node" for each in peers), own]
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(shown))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(shown))
        monkeypatch.setattr(torch.cuda, "set_device", calls.append)
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=f"GPU-{shown[device.index]}")
        )
        job = SimpleNamespace(channel=channel, host="node", topology=SimpleNamespace(local_rank=local_rank))
        backend = CudaBackend(job, BackendChoice("cuda", "as asked", Hardware("", 0, 8, 0)))
        backend._join = calls.append
        backend.open("auto", deterministic)
        assert calls == [backend.device, "nccl"], "NCCL uses the device that is current"
        return backend

    return open_


@pytest.mark.parametrize(
    "shown, index",
    [(range(8), 5), ([5], 0), ([4, 5, 6, 7], 1)],
    ids=["the whole node", "only its own", "those of its socket"],
)
def test_local_rank_5_gets_gpu_5_whatever_slurm_shows_it(open_rank, shown, index):
    assert open_rank(5, shown, peers=range(5)).device == torch.device("cuda", index)


@pytest.mark.parametrize("shown", [[0], [0, 1]], ids=["one id for the whole job", "more ranks than GPUs"])
def test_sharing_a_gpu_is_refused(open_rank, shown):
    with pytest.raises(UsageError, match=r"would share one GPU \(GPU-0 on node\)"):
        open_rank(2, shown, peers=[0, 1])


def test_a_torch_without_cuda_is_refused(open_rank):
    with pytest.raises(UsageError, match="Install a CUDA build of torch"):
        open_rank(0, [])


@pytest.fixture
def precision_settings():
    """Puts back torch's defaults."""
    yield
    backends = torch.backends
    backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cudnn.deterministic = False, True, False
    backends.fp32_precision = backends.cuda.matmul.fp32_precision = "none"


@pytest.mark.parametrize(
    "settings, name, value",
    [
        (torch.backends.cudnn, "allow_tf32", True),
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends, "fp32_precision", "tf32"),
    ],
    ids=["old cudnn", "old matmul", "new matmul", "new everywhere"],
)
def test_tf32_loosens_the_reference_and_deterministic_turns_it_off(
    open_rank, precision_settings, monkeypatch, settings, name, value
):
    monkeypatch.setattr(os, "environ", {})
    torch.backends.cudnn.allow_tf32 = False
    assert open_rank(0, [0]).epsilon("fp32") == 2**-23
    setattr(settings, name, value)
    assert open_rank(0, [0]).epsilon("fp32") == 2**-10
    assert open_rank(0, [0], deterministic=True).epsilon("fp32") == 2**-23
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.deterministic and not torch.backends.cudnn.benchmark
    assert os.environ == {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
