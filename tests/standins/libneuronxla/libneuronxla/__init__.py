"""A stand-in for AWS's libneuronxla, whose presence makes torch_xla derive its Neuron settings at import."""


def configure_environment():
    """The real one sets up the compiler, which the stand-in lacks."""
