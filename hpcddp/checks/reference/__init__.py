"""Whether a step equals one in plain PyTorch."""
