"""A stand-in for the XLA flavour of AWS's torch_neuronx. It is not that package."""
