import os


def init():
    """torch_xla calls this during its import. It derives Neuron's settings, then puts XLA's CPU device in the core's
    place, under Neuron's name."""
    from torch_xla import runtime
    from torch_xla._internal import neuron

    if os.environ.get("PJRT_DEVICE") != "NEURON":
        raise RuntimeError("torch_neuronx stand-in: PJRT_DEVICE=NEURON must be set before torch_xla is imported")
    os.environ.setdefault("XLA_DISABLE_FUNCTIONALIZATION", "1")
    neuron.set_envvar_defaults()
    neuron.configure_pjrt_environment()
    os.environ["PJRT_DEVICE"] = "CPU"
    runtime.device_type = lambda: "NEURON"
