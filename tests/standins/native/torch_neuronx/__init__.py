"""A stand-in for AWS's native torch_neuronx, written from its documented behaviour. It is not that package.

`neuron` is a real torch device whose memory and kernels are the CPU's. What the real stack gets wrong silently, or
hangs on, raises here.
"""

import ctypes
import os
import sys

import torch

from torch_neuronx import group, kernels, runtime

is_neuron_runtime_initialized = runtime.is_initialized


def load():
    """torch calls this at the end of its own import."""
    runtime.library = ctypes.CDLL(os.environ["STANDIN_LIBRARY"])
    runtime.library.register_device()
    torch.utils.rename_privateuse1_backend("neuron")
    torch._register_device_module("neuron", runtime)
    sys.modules["torch.neuron"] = runtime
    kernels.register()
    torch.distributed.Backend.register_backend("neuron", group.create, extended_api=True, devices=["neuron"])
