"""The stand-in's `torch.neuron`. Asking about devices starts the runtime, as it does on the real stack."""

import os
from contextlib import nullcontext

import torch

library = None
environment_at_import = dict(os.environ)
core = None  # None until the runtime starts
generator = torch.Generator()  # the core's own, which dropout draws from and saved state misses
_seed = 0


def is_initialized():
    return core is not None


def start(index=0):
    global core
    if core is None:
        core = index
        library.set_index(index)
    return core


def current_device():
    return start()


def device_count():
    start()
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_available():
    return device_count() > 0


def set_device(device):
    if (index := getattr(device, "index", device)) not in (None, -1, start()):
        raise RuntimeError(f"this process has only neuron:{core}, not neuron:{index}")


def manual_seed(seed):
    global _seed
    _seed = seed
    if is_initialized():  # an earlier seed is lost
        generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return torch.tensor([_seed]).view(torch.uint8)


def set_rng_state(state, device=None):
    global _seed
    _seed = state.view(torch.int64).item()
    torch.default_generator.manual_seed(_seed)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def Stream(**settings):
    return torch.Stream(torch.device("neuron", start()), **settings)


def Event():
    return torch.Event(torch.device("neuron", start()))


def current_stream(device=None):
    return Stream()


def stream(_):
    return nullcontext()


def synchronize(device=None):
    start()


def max_memory_allocated(device=None):
    return 123_456


def _is_in_bad_fork():
    return False
